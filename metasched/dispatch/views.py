"""Turns the operands of `numpy.matmul` into a workload and views that are shaped as stored."""

import functools
import importlib
import itertools
import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from metasched.errors import InputError
from metasched.runtime.arrays import Arrays
from metasched.workload import Matmul

_DLPACK_CPU = 1
# Checking a workload's arguments takes longer than a small product.
_workload = functools.lru_cache(maxsize=4096)(Matmul)


def as_array(operand: Any) -> Any:
    """Other libraries' tensors are taken without a copy: by NumPy on the CPU, and by PyTorch on a GPU."""
    torch = sys.modules.get("torch")
    if isinstance(operand, np.ndarray) or (torch is not None and isinstance(operand, torch.Tensor)):
        return operand
    if not hasattr(operand, "__dlpack__"):
        return np.asarray(operand)
    if operand.__dlpack_device__()[0] == _DLPACK_CPU:
        return np.from_dlpack(operand)
    try:
        return importlib.import_module("torch").from_dlpack(operand)
    except ImportError as error:
        raise InputError("GPU tensors of other libraries are read through PyTorch; install it") from error


def result_shape(a: Any, b: Any) -> tuple[int, ...]:
    left, right = tuple(a.shape), tuple(b.shape)
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise InputError(f"cannot multiply the shapes {left} and {right}")
    try:
        batch = np.broadcast_shapes(left[:-2], right[:-2])
    except ValueError as error:
        raise InputError(f"the batch dimensions of {left} and {right} do not broadcast") from error
    return (*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))


@dataclass(frozen=True)
class Product:
    workload: Matmul
    a: Any
    b: Any

    @classmethod
    def of(cls, arrays: Arrays, a: Any, b: Any) -> "Product":
        """For operands that are not empty."""
        a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        if a.ndim > 2 and b.ndim == 2 and _rows_continue(arrays, a):
            a = a.reshape(-1, a.shape[-1])  # one tall product, as in a linear layer
        batch = np.broadcast_shapes(tuple(a.shape[:-2]), tuple(b.shape[:-2]))
        (a, a_letter, lda, stride_a), (b, b_letter, ldb, stride_b) = (
            _stored(arrays, x, batch) for x in (a, b)
        )
        m, k = a.shape[1:][:: 1 if a_letter == "n" else -1]
        n = b.shape[2 if b_letter == "n" else 1]
        strides: dict[str, Any] = {"lda": lda, "ldb": ldb, "stride_a": stride_a, "stride_b": stride_b}
        return cls(_workload(m, n, k, a.shape[0], a.dtype, layout=a_letter + b_letter, **strides), a, b)


def _rows_continue(arrays: Arrays, array: Any) -> bool:
    """Whether all dimensions but the last merge into one without a copy."""
    steps = [pair for pair in zip(array.shape[:-1], arrays.byte_strides(array), strict=False) if pair[0] > 1]
    return all(outer == extent * inner for (_, outer), (extent, inner) in itertools.pairwise(steps))


def _stored(arrays: Arrays, array: Any, batch: tuple[int, ...]) -> tuple[Any, str, int | None, int | None]:
    """A (batch, rows, columns) view, its layout's letter, and its pitch and stride unless it is copied."""
    matrix = tuple(array.shape[-2:])
    whole = (np.broadcast_to if isinstance(array, np.ndarray) else type(array).expand)(
        array, (*batch, *matrix)
    )
    stack = whole.reshape(math.prod(batch), *matrix)
    size = array.dtype.itemsize
    for letter, view in (("n", stack), ("t", stack.swapaxes(1, 2))):
        (_, rows, columns), (stride, pitch, step) = view.shape, arrays.byte_strides(view)
        rows_apart = rows == 1 or (pitch >= columns * size and pitch % size == 0)
        if (columns == 1 or step == size) and rows_apart and stride >= 0 and stride % size == 0:
            return view, letter, pitch // size, stride // size
    return stack, "n", None, None
