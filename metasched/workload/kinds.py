"""From a stored description, or from what a user passes, to a workload of its kind."""

import reprlib
import sys
from collections.abc import Mapping
from typing import Any

from metasched.errors import InputError
from metasched.workload.base import Workload
from metasched.workload.function import Function
from metasched.workload.matmul import Matmul

KINDS: dict[str, type[Matmul] | type[Function]] = {"matmul": Matmul, "function": Function}


def workload_from_description(description: Mapping[str, Any]) -> Workload:
    return KINDS.get(description.get("kind", "matmul"), Matmul).from_description(description)


def as_workload(value: object) -> Workload:
    """A workload as it is; a TIR PrimFunc, or an IRModule of one, as a `Function`."""
    if isinstance(value, Workload):
        return value
    tvm = sys.modules.get("tvm")  # whoever has a PrimFunc has imported it
    if tvm is None or not isinstance(value, tvm.ir.BaseFunc | tvm.IRModule):
        raise InputError(f"a workload is a metasched.Matmul or a TIR PrimFunc, not {reprlib.repr(value)}")
    from metasched.kinds.function.wrapping import wrap

    return wrap(value)
