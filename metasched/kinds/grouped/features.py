"""A grouped workload as numbers, for the cost model and the roofline."""

import math

from metasched.target import Target
from metasched.workload import DTYPES, DType
from metasched.workload.routed import Routed

HAS_PRIOR = False


def workload_features(workload: Routed, target: Target) -> dict[str, float]:
    return {
        "intensity": math.log2(workload.flops / workload.bytes_moved),
        "rows_a_group": math.log2(workload.slots / workload.busy_groups),
        "element_bytes": workload.in_type.size,
    }


def multiplied_type(workload: Routed) -> DType | None:
    return DTYPES["float8_e4m3fn"] if workload.rounds else workload.in_type
