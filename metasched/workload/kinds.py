"""From a stored description back to a workload of its kind."""

from collections.abc import Mapping
from typing import Any

from metasched.workload.base import Workload
from metasched.workload.matmul import Matmul

KINDS = {"matmul": Matmul}


def workload_from_description(description: Mapping[str, Any]) -> Workload:
    return KINDS.get(description.get("kind", "matmul"), Matmul).from_description(description)
