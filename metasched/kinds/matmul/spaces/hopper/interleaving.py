"""Tiles of every n-th row, for an A whose rows start where TMA loads them slowly.

Every n-th row lies equally far past a boundary. So the product is taken as a batch of n, and each begins K
that much early, where TMA fills in zeros.
"""

import math
from dataclasses import replace

from metasched.codegen.hopper.tma import FETCH_BYTES
from metasched.codegen.values import VECTOR_BYTES
from metasched.workload import Matmul

_FEWEST_ROWS = 48  # in one matrix of the batch; with fewer, B is most of what a tile loads


def periods(workload: Matmul) -> set[int]:
    """The values that n may have. 1 leaves the rows as they are."""
    a = workload.operands["a"]
    period = FETCH_BYTES // math.gcd(a.pitch * a.dtype.size, FETCH_BYTES)
    plain = workload.batch == 1 and not (workload.min_m or workload.quantized or workload.fusions)
    in_place = workload.k_contiguous("a") and a.rows_aligned(VECTOR_BYTES)  # a copy has aligned rows
    divides = workload.m % period == 0 and workload.m // period >= _FEWEST_ROWS
    # The epilogue's other matrices are dense, so a batch would take their rows in another order.
    in_order = all(each.rank < 2 or each.name == "c" for each in workload.epilogue_operands)
    # An early start changes which products one instruction sums, and so a row's bits.
    return {1, period} if plain and in_place and divides and in_order and not workload.invariant else {1}


def interleaved(workload: Matmul, period: int) -> Matmul:
    """The same product in the same memory. Matrix i of the batch has rows i, i + period, and so on."""
    if period == 1:
        return workload
    a, c = (workload.operands[name].pitch for name in "ac")
    batch = replace(workload, m=workload.m // period, batch=period, lda=period * a, ldc=period * c)
    return replace(batch, stride_a=a, stride_b=0, stride_c=c)
