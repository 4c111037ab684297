"""Batch invariance: which kernels may compute a product whose rows must not depend on M.

Rounding makes a sum depend on its order, and each family of instructions has an order of its own. So one
space serves such a product on a device, and all its kernels add up K in one and the same order.
"""

from metasched.target import Target
from metasched.workload import Matmul

OTHER_ORDER = "these kernels sum in another order than the invariant ones"


def order_is_fixed(workload: Matmul) -> bool:
    """Sums of integers are exact in any order."""
    return workload.invariant and workload.accumulator.is_float


def breaks_invariance(space: str, workload: Matmul, target: Target) -> bool:
    return order_is_fixed(workload) and space != _invariant_space(workload, target)


def _invariant_space(workload: Matmul, target: Target) -> str:
    """The answer depends on the dtype, the quantisation and the device alone."""
    dtype = workload.product_type
    if workload.weights and target.arch == "sm_90a":
        return "hopper_packed"
    if workload.weights and (target.kind == "cpu" or target.sm >= 80):
        return "cpu_decode" if target.kind == "cpu" else "decode"
    if workload.scaling != "tensor" and target.arch == "sm_90a":
        return "hopper_row_scaled" if workload.scaling == "row" else "hopper_scaled"
    if workload.scaling != "tensor" and target.sm >= 89:
        return "mma_scaled"
    if workload.quantized:
        return "cpu_packed_scaled" if target.kind == "cpu" else "cuda_cores_quantized"
    if target.kind == "cpu":
        return "cpu_packed"
    if dtype.tensor_core_sm is None:
        return "fma" if target.sm >= 80 else "cuda_cores"
    if target.arch == "sm_90a" and dtype.size < 8:
        return "hopper"
    return "mma" if target.sm >= dtype.tensor_core_sm else "cuda_cores"
