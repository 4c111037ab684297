"""Checks a caller's arrays against a workload, and copies those that do not lie as its kernel expects."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from metasched.errors import InputError
from metasched.runtime.arrays import Arrays
from metasched.runtime.artifact import GPU_ALIGNMENT
from metasched.workload import Matmul


def fits(arrays: Arrays, workload: Matmul, name: str, array: Any) -> bool:
    """Whether the kernel can use `array` where it lies."""
    operand = workload.operands["c" if name == "out" else name]
    arrays.check(name, array, operand)
    shape = (1,) * (3 - array.ndim) + tuple(array.shape)
    strides = (0,) * (3 - array.ndim) + arrays.byte_strides(array)
    if shape != operand.extents and (operand.stride or shape != (1, *operand.extents[1:])):
        hint = ", as it is stored transposed" if name in ("a", "b") and workload.transposed(name) else ""
        raise InputError(
            f"{name} has shape {tuple(array.shape)}, and this kernel takes {operand.shape}{hint}"
        )
    alignment = operand.dtype.size if arrays.gpu is None else GPU_ALIGNMENT
    return arrays.address(array) % alignment == 0 and all(
        extent == 1 or found == wanted * operand.dtype.size
        for extent, found, wanted in zip(shape, strides, operand.strides, strict=True)
    )


def usable_input(arrays: Arrays, workload: Matmul, name: str, array: Any) -> Any:
    operand = workload.operands[name]
    if fits(arrays, workload, name, array):
        return array
    if operand.overlaps_itself:
        # Its matrices share memory, so a copy is faithful only if the caller's share it in the same way.
        stacked = array.ndim == 3 and array.shape[0] > 1
        if operand.stride or (stacked and arrays.byte_strides(array)[0]):
            raise InputError(f"{name} must be aligned and have the batch stride {operand.stride}")
        operand, array = replace(operand, batch=1, rank=2), array[0] if stacked else array
    copy = arrays.allocate(operand)
    arrays.copy(copy, array)
    return copy


def usable_output(arrays: Arrays, workload: Matmul, out: Any, inputs: Mapping[str, Any]) -> Any:
    operands, c = workload.operands, workload.operands["c"]
    if out is not None and fits(arrays, workload, "out", out):
        start = arrays.address(out)
        distances = ((arrays.address(array) - start, operands[name]) for name, array in inputs.items())
        if not any(-operand.span_bytes < distance < c.span_bytes for distance, operand in distances):
            return out
    fresh = arrays.allocate(c)
    if workload.accumulate:
        arrays.copy(fresh, out)
    return fresh
