"""A whole workload on NumPy: the CPU's vendor library."""

import ctypes
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from metasched.workload import DType, Matmul, Operand
from metasched.workload.quantized import SCALE_BLOCK

# erfc(x) = t * p(t) * exp(-x * x) with t = 1 / (1 + 0.3275911 x), within 1.5e-7
# (Abramowitz and Stegun, 7.1.26).
_ERFC_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


class NumpyMath:
    def relu(self, x: Any) -> Any:
        return np.maximum(x, 0)

    def erf(self, x: Any) -> Any:
        """NumPy has none. Python's is exact but slow, so float32 gets a formula."""
        if x.dtype == np.float64:
            return np.vectorize(math.erf, otypes=[np.float64])(x)
        t = 1 / (1 + 0.3275911 * np.abs(x))
        return np.copysign(1 - t * np.polyval(np.array(_ERFC_POLYNOMIAL, x.dtype), t) * np.exp(-x * x), x)

    def sigmoid(self, x: Any) -> Any:
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(-x))

    def round_to(self, x: Any, dtype: DType) -> Any:
        return x.astype(dtype.numpy).astype(x.dtype)


def array_at(address: int, operand: Operand) -> Any:
    """A (batch, rows, columns) view of memory that someone else owns."""
    memory = memoryview((ctypes.c_char * operand.span_bytes).from_address(address))
    strides = [stride * operand.dtype.size for stride in operand.strides]
    return np.ndarray(operand.extents, operand.dtype.numpy, memory, strides=strides)


def inputs_of(workload: Matmul, arrays: Mapping[str, Any]) -> list[Any]:
    """A as [M,K] and B as [K,N], however they are stored. With block scales they are scaled copies."""
    if workload.scaling == "block":
        by_row = arrays["scale_a"], arrays["scale_b"].repeat(SCALE_BLOCK, axis=-2)[..., : workload.n, :]
        a, b = (
            arrays[name].astype(np.float32) * scales.repeat(SCALE_BLOCK, axis=-1)[..., : workload.k]
            for name, scales in zip("ab", by_row, strict=True)
        )
        return [a, b.swapaxes(-1, -2)]
    return [arrays[name].swapaxes(-1, -2) if workload.transposed(name) else arrays[name] for name in "ab"]


def finish_sums(workload: Matmul, sums: Any, arrays: Mapping[str, Any], dtype: Any) -> Any:
    """The epilogue, computed in `dtype`."""
    elements = {each.name: arrays[each.name].astype(dtype, copy=False) for each in workload.epilogue_operands}
    values = sums.astype(dtype, copy=False)
    with np.errstate(over="ignore"):
        for step in workload.steps:
            if values.dtype.kind == "u":  # NumPy refuses negative constants here, and kernels wrap them
                step = replace(step, arguments=tuple(argument % 2**32 for argument in step.arguments))
            values = step(NumpyMath(), values, elements)
    return values


class NumpyMatmul:
    """Narrow inputs are widened first, as a user would: NumPy's own float16 product has no BLAS."""

    name = "NumPy"
    workspace_bytes = 0

    def __init__(self, workload: Matmul) -> None:
        self._workload = workload

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], object]:
        workload = self._workload
        arrays = {name: array_at(addresses[name], operand) for name, operand in workload.operands.items()}
        (a, b), c, wide = inputs_of(workload, arrays), arrays["c"], workload.accumulator.numpy
        if not workload.steps and workload.in_type.numpy == wide == c.dtype:
            return lambda: np.matmul(a, b, out=c)

        def run() -> None:
            sums = np.matmul(*(each.astype(wide, copy=False) for each in inputs_of(workload, arrays)))
            with np.errstate(over="ignore"):
                np.copyto(
                    c, finish_sums(workload, sums, arrays, workload.epilogue_type.numpy), casting="unsafe"
                )

        return run

    def close(self) -> None:
        """Holds nothing."""
