"""A matmul as numbers, for the cost model and the roofline."""

import math

from metasched.target import Target
from metasched.workload import DType, Matmul

HAS_PRIOR = True


def workload_features(workload: Matmul, target: Target) -> dict[str, float]:
    operands = workload.operands
    return {
        "intensity": math.log2(workload.flops / workload.bytes_moved),
        "work_a_core": math.log2(workload.flops / target.cores),
        "bytes_in_l2": workload.bytes_moved / max(target.cache_bytes, 1),
        "output_share": operands["c"].data_bytes / workload.bytes_moved,
        "element_bytes": workload.in_type.size,
        "whole_lines": sum(operands[name].rows_aligned(128) for name in "abc"),
        "inputs_along_k": sum(map(workload.k_contiguous, "ab")),
        "epilogue_work": sum(1 if step.exact else 7 for step in workload.steps),
    }


def multiplied_type(workload: Matmul) -> DType | None:
    return workload.product_type
