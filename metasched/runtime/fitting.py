"""Matches a caller's arguments to the operands, and copies those that do not fit where they lie."""

import numbers
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from metasched.errors import InputError
from metasched.runtime.arrays import Arrays
from metasched.runtime.artifact import GPU_ALIGNMENT
from metasched.workload import Operand, OperandRole, Workload


def _keywords(names: Sequence[str], otherwise: str) -> str:
    return ", ".join(f"{name}=" for name in names) or otherwise


def by_operand(
    workload: Workload, arguments: Sequence[Any], out: Any, named: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's values under the operands' names. An output that the caller left out is None."""
    operands = list(workload.operands.values())
    inputs, outputs, keywords = (
        [each for each in operands if each.passed_by == way] for way in ("position", "out", "keyword")
    )
    given, extra = {}, dict(named)
    if len(arguments) == len(inputs) + len(outputs) and out is None:
        given = dict(zip((each.name for each in operands if each not in keywords), arguments, strict=True))
    else:
        values = [
            *arguments,
            *(extra.pop(each.label) for each in inputs[len(arguments) :] if each.label in extra),
        ]
        results = [None] * len(outputs) if out is None else out if isinstance(out, tuple | list) else [out]
        if len(values) != len(inputs) or len(results) != len(outputs):
            first, then = (", ".join(each.label for each in group) for group in (inputs, outputs))
            raise InputError(
                f"this kernel takes ({first}), and then or as out= ({then}); "
                f"it was given {len(values)} argument{'s' * (len(values) != 1)}"
                + f" and {len(results)} in out="
                * (out is not None)
            )
        given = dict(zip((each.name for each in (*inputs, *outputs)), (*values, *results), strict=True))
    found = {each.name: 1.0 for each in keywords if each.role is OperandRole.SCALE and not each.rank} | extra
    if found.keys() != {each.name for each in keywords}:
        raise InputError(
            f"this kernel takes {_keywords([each.name for each in keywords], 'no further operands')}, "
            f"and was given {_keywords(list(extra), 'none')}"
        )
    return {name: _as_array(workload.operands[name], value) for name, value in (given | found).items()}


def _as_array(operand: Operand, value: Any) -> Any:
    """A packed weight's words, a widened copy, or a vector of scales turned the way that the operand lies."""
    if hasattr(value, "packing"):  # a PackedWeight, whose module would slow a first call down
        if value.packing != operand.packed:
            wanted = operand.packed or "a plain array"
            raise InputError(f"{operand.label} is packed as {value.packing}, and this kernel takes {wanted}")
        return value.data
    if operand.packed and "int32" not in str(getattr(value, "dtype", "")):
        raise InputError(f"{operand.label} must be {operand.packed} from metasched.pack or quantize")
    if operand.widens and str(getattr(value, "dtype", "")).removeprefix("torch.") in operand.widens:
        if isinstance(value, np.ndarray):
            return value.astype(operand.dtype.numpy)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return value.to(getattr(torch, operand.dtype.name))
    if operand.role is OperandRole.SCALE and (shape := getattr(value, "shape", ())):
        if operand.shape[1:] == (1,) and len(shape) == 1:
            return value[:, None]
        if operand.rank == 1 and tuple(shape[1:]) == (1,):
            return value[:, 0]
    return value


def is_number(operand: Operand, value: Any) -> bool:
    """Whether `value` stands for the one element of the operand."""
    if operand.role is OperandRole.SCALE and not operand.rank:
        return isinstance(value, int | float | np.generic)
    return operand.role is OperandRole.SCALAR


def number_in_memory(arrays: Arrays, operand: Operand, value: Any) -> Any:
    dtype = operand.dtype
    if dtype.is_float and isinstance(value, numbers.Real | np.generic):
        return arrays.filled(operand, float(value))
    if (
        isinstance(value, numbers.Integral | np.bool_)
        and -dtype.signed << dtype.digits <= int(value) < 1 << dtype.digits
    ):
        return arrays.filled(operand, int(value))
    raise InputError(f"{operand.label} must be a number that fits {dtype.name}, not {value!r}")


def extents_of(workload: Workload, arrays: Arrays, given: Mapping[str, Any]) -> dict[str, int]:
    """Each run-time extent, from the first operand that has it."""
    found = {}
    for name, allowed in workload.run_time_extents.items():
        operand = next(each for each in workload.operands.values() if each.run_time_rows == name)
        arrays.check(operand, array := given[operand.name])
        found[name] = rows = int(array.shape[-2]) if array.ndim > 1 else 1
        if rows not in allowed:
            raise InputError(
                f"{operand.label} has {rows} rows, and this kernel takes {allowed[0]} to {allowed[-1]}"
            )
    return found


def fits(arrays: Arrays, operand: Operand, array: Any) -> bool:
    """Whether the kernel can use `array` where it lies. Raises if even a copy would not do."""
    arrays.check(operand, array)
    # Up to three dimensions, leading ones of size 1 may be added or left out.
    shape = (1,) * (3 - array.ndim) + tuple(array.shape)
    strides = (0,) * (3 - array.ndim) + arrays.byte_strides(array)
    wanted, steps = (operand.shape, operand.steps) if operand.rank > 3 else (operand.extents, operand.strides)
    if shape != wanted and (operand.stride or shape != (1, *wanted[1:])):
        raise InputError(
            f"{operand.label} has shape {tuple(array.shape)}, and this kernel takes {operand.shape}"
            + ", as it is stored transposed" * operand.transposed
        )
    alignment = operand.dtype.size if arrays.gpu is None else GPU_ALIGNMENT
    return arrays.address(array) % alignment == 0 and all(
        extent == 1 or found == step * operand.dtype.size
        for extent, found, step in zip(shape, strides, steps, strict=True)
    )


def _copy(arrays: Arrays, operand: Operand, array: Any) -> Any:
    if operand.overlaps_itself:
        # Its matrices share memory, so a copy is faithful only if the caller's share it in the same way.
        stacked = array.ndim == 3 and array.shape[0] > 1
        if operand.stride or (stacked and arrays.byte_strides(array)[0]):
            raise InputError(f"{operand.label} must be aligned and have the batch stride {operand.stride}")
        operand, array = replace(operand, batch=1, rank=2), array[0] if stacked else array
    copy = arrays.allocate(operand)
    if operand.role is not OperandRole.OUTPUT or operand.partly_written:
        arrays.copy(copy, array)
    return copy


def usable_operands(arrays: Arrays, workload: Workload, given: Mapping[str, Any]) -> dict[str, Any]:
    """Memory for every operand: the caller's own, a copy of it, or a new output."""
    operands, usable = workload.operands, {}
    for name, operand in operands.items():
        if (array := given[name]) is not None or operand.passed_by != "out":
            usable[name] = array if fits(arrays, operand, array) else _copy(arrays, operand, array)
        elif operand.role is OperandRole.IN_PLACE:
            raise InputError("this kernel adds to its output; pass that as out=")
        else:
            usable[name] = arrays.filled(operand, 0) if operand.partly_written else arrays.allocate(operand)
    # A kernel assumes that what it writes shares no memory with any other operand.
    for name, output in operands.items():
        if output.written and usable[name] is given[name]:
            start = arrays.address(usable[name])
            if any(
                -other.span_bytes < arrays.address(usable[other.name]) - start < output.span_bytes
                for other in operands.values()
                if other is not output
            ):
                usable[name] = _copy(arrays, output, given[name])
    return usable
