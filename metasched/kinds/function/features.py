"""Nothing carries over between functions, so the cost model learns from one function's trials alone."""

from metasched.target import Target
from metasched.workload import DType, Function

HAS_PRIOR = False


def workload_features(workload: Function, target: Target) -> dict[str, float]:
    return {}


def multiplied_type(workload: Function) -> DType | None:
    return None  # it may mix several
