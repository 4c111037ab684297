"""Inputs and reference results on the CPU, from NumPy in more precision than any kernel has."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from metasched.baselines.numpy_matmul import finish_sums, inputs_of, normalised
from metasched.measure.cases import Draw
from metasched.workload import Matmul

# Products of two 16-bit halves add up exactly in float64 for this many terms.
_EXACT_TERMS = 2**20


def draw_values(random: np.random.Generator, draw: Draw, shape: tuple[int, ...]) -> Any:
    if not draw.integers:
        return random.uniform(-draw.limit if draw.signed else draw.limit / 2, draw.limit, shape)
    values = random.integers(1, int(draw.limit), shape, endpoint=True)
    if draw.signed:
        values *= random.integers(0, 2, shape, dtype=np.int8) * 2 - 1
    return values if draw.density == 1 else values * (random.random(shape, np.float32) < draw.density)


def reference(workload: Matmul, arrays: Mapping[str, Any]) -> Any:
    """C before it is rounded to the output's type: in float64, or in integers that wrap."""
    a, *weights = inputs_of(workload, arrays)
    if not workload.in_type.is_float:
        sums = [_wrapping_product(a, weights[0]).astype(workload.accumulator.numpy)]
    else:
        a = normalised(workload, a.astype(np.float64), arrays)
        multiply = _split_product if workload.in_type.size == 8 else np.matmul
        sums = [multiply(a, b.astype(np.float64)) for b in weights]
    computed = np.float64 if workload.out_type.is_float else workload.epilogue_type.numpy
    return finish_sums(workload, sums, arrays, computed)


def _split_product(a: Any, b: Any) -> Any:
    """The leading bits multiply without rounding, so only the small remainder has an error."""
    a_high, b_high = (np.round(x * 2.0**14) / 2.0**14 for x in (a, b))
    return a_high @ b_high + (a_high @ (b - b_high) + (a - a_high) @ b)


def _wrapping_product(a: Any, b: Any) -> Any:
    """Modulo 2**32, through BLAS: NumPy's own integer product would take minutes."""
    total = np.zeros((), np.int64)
    for first in range(0, a.shape[-1], _EXACT_TERMS):
        part = slice(first, first + _EXACT_TERMS)
        (a_high, a_low), (b_high, b_low) = (
            [half.astype(np.float64) for half in np.divmod(x.astype(np.uint32), 2**16)]
            for x in (a[..., part], b[..., part, :])
        )
        crossed = (a_high @ b_low + a_low @ b_high).astype(np.int64)
        total = total + (a_low @ b_low).astype(np.int64) + (crossed << 16)
    return total
