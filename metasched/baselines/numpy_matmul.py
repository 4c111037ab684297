"""A whole workload on NumPy: the CPU's vendor library."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from metasched.workload import DType, Matmul, Operand
from metasched.workload.epilogue import gate_steps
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
    """A as [M,K], then B and any `up` as [K,N], however they are stored. Block scales make scaled copies."""
    names = ("a", *workload.weight_names)
    if workload.scaling == "block" and not workload.weights:
        of_weights = (arrays[f"scale_{name}"].repeat(SCALE_BLOCK, axis=-2) for name in names[1:])
        by_row = arrays["scale_a"], *(each[..., : workload.n, :] for each in of_weights)
        a, *weights = (
            arrays[name].astype(np.float32) * scales.repeat(SCALE_BLOCK, axis=-1)[..., : workload.k]
            for name, scales in zip(names, by_row, strict=True)
        )
        return [a, *(b.swapaxes(-1, -2) for b in weights)]
    return [arrays[name].swapaxes(-1, -2) if workload.transposed(name) else arrays[name] for name in names]


def normalised(workload: Matmul, a: Any, arrays: Mapping[str, Any]) -> Any:
    """A after the workload's norm, if it has one."""
    if not workload.norm:
        return a
    return a / np.sqrt(np.square(a).mean(-1, keepdims=True) + workload.norm) * arrays["norm"].astype(a.dtype)


def finish_sums(workload: Matmul, sums: Sequence[Any], arrays: Mapping[str, Any], dtype: Any) -> Any:
    """The gate and the epilogue, computed in `dtype`, from the product with each weight."""
    elements = {each.name: arrays[each.name].astype(dtype, copy=False) for each in workload.epilogue_operands}
    values, elements["up"] = (sums[place].astype(dtype, copy=False) for place in (0, -1))
    with np.errstate(over="ignore"):
        for step in (*(gate_steps(workload.gate) if workload.gate else ()), *workload.steps):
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
        (a, b, *_), c, wide = inputs_of(workload, arrays), arrays["c"], workload.accumulator.numpy
        if not workload.steps and not workload.fusions and workload.in_type.numpy == wide == c.dtype:
            return lambda: np.matmul(a, b, out=c)

        def run() -> None:
            a, *weights = (each.astype(wide, copy=False) for each in inputs_of(workload, arrays))
            a = normalised(workload, a, arrays)
            sums = [a @ b for b in weights]
            with np.errstate(over="ignore"):
                np.copyto(
                    c, finish_sums(workload, sums, arrays, workload.epilogue_type.numpy), casting="unsafe"
                )

        return run

    def close(self) -> None:
        """Holds nothing."""
