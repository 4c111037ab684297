"""Turns the operands of `numpy.matmul` into a workload and views that are shaped as stored."""

import functools
import itertools
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from metasched.dispatch.operands import batch_shape
from metasched.errors import InputError
from metasched.runtime.arrays import Arrays
from metasched.workload import Matmul

# Checking a workload's arguments takes longer than a small product.
_workload = functools.lru_cache(maxsize=4096)(Matmul)


@dataclass(frozen=True)
class Product:
    workload: Matmul
    a: Any
    b: Any
    c: Any  # None unless the caller's `out` can be written where it lies

    @classmethod
    def of(
        cls,
        arrays: Arrays,
        a: Any,
        b: Any,
        bias: bool = False,
        out: Any = None,
        accumulate: bool = False,
        precision: str | None = None,
    ) -> "Product":
        """For operands that are not empty."""
        a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        if a.ndim > 2 and b.ndim == 2 and _rows_continue(arrays, a):
            a = a.reshape(-1, a.shape[-1])  # one tall product, as in a linear layer
        batch = batch_shape(tuple(a.shape), tuple(b.shape))
        (a, a_letter, lda, stride_a), (b, b_letter, ldb, stride_b) = (
            _stored(arrays, x, batch) for x in (a, b)
        )
        m, k = a.shape[1:][:: 1 if a_letter == "n" else -1]
        n = b.shape[2 if b_letter == "n" else 1]
        options: dict[str, Any] = {"lda": lda, "ldb": ldb, "stride_a": stride_a, "stride_b": stride_b}
        workload = _workload(
            m,
            n,
            k,
            a.shape[0],
            a.dtype,
            None,
            a_letter + b_letter,
            "bias" * bias,
            precision=precision,
            **options,
        )
        if out is not None:
            c, letter, ldc, stride_c = _stored(arrays, out.reshape(a.shape[0], m, n), a.shape[:1])
            # A reshape that had to copy has another address.
            if letter == "n" and ldc is not None and arrays.address(c) == arrays.address(out):
                with suppress(InputError):  # its matrices may overlap
                    return cls(replace(workload, accumulate=accumulate, ldc=ldc, stride_c=stride_c), a, b, c)
        return cls(workload, a, b, None)


def _rows_continue(arrays: Arrays, array: Any) -> bool:
    """Whether all dimensions but the last merge into one without a copy."""
    steps = [pair for pair in zip(array.shape[:-1], arrays.byte_strides(array), strict=False) if pair[0] > 1]
    return all(outer == extent * inner for (_, outer), (extent, inner) in itertools.pairwise(steps))


def _stored(arrays: Arrays, array: Any, batch: tuple[int, ...]) -> tuple[Any, str, int | None, int | None]:
    """A (batch, rows, columns) view, its layout's letter, and its pitch and stride unless it is copied."""
    matrix = tuple(array.shape[-2:])
    if math.prod(array.shape[:-2]) != math.prod(batch):
        array = (np.broadcast_to if isinstance(array, np.ndarray) else type(array).expand)(
            array, (*batch, *matrix)
        )
    stack = array.reshape(math.prod(batch), *matrix)
    size = array.dtype.itemsize
    for letter, view in (("n", stack), ("t", stack.swapaxes(1, 2))):
        (_, rows, columns), (stride, pitch, step) = view.shape, arrays.byte_strides(view)
        rows_apart = rows == 1 or (pitch >= columns * size and pitch % size == 0)
        if (columns == 1 or step == size) and rows_apart and stride >= 0 and stride % size == 0:
            return view, letter, pitch // size, stride // size
    return stack, "n", None, None
