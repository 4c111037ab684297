"""The product of two arrays, by the fastest implementation that has been measured for it."""

import sys
from typing import Any

import numpy as np

from metasched.database.store import Database, Location
from metasched.dispatch.fallback import library_product
from metasched.dispatch.operands import as_array, check_operands, needs_operator
from metasched.dispatch.recording import note_call, recordings
from metasched.dispatch.selection import tuned_kernel
from metasched.dispatch.views import Product
from metasched.runtime.arrays import Arrays, arrays_like
from metasched.runtime.kernel import Kernel
from metasched.runtime.shortcut import Shortcut, shortcut
from metasched.workload import known_dtype

_MAX_SHORTCUTS = 1 << 16
# By all that decided the kernel, with the number of races that this process had added by then.
_shortcuts: dict[tuple[Any, ...], tuple[int, Shortcut]] = {}


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    out: Any = None,
    accumulate: bool = False,
    db: Database | Location = None,
    autotune: bool = False,
) -> Any:
    """`numpy.matmul` for NumPy arrays, torch tensors and other DLPack tensors of one dtype and device.

    int8 gives int32, and fp8 gives bfloat16. `bias` is added to every row, and `accumulate` adds the result
    to `out`. A workload that `db` does not hold is tuned with `autotune`; otherwise it goes to the array's
    own library, with one warning that names the command to tune it.
    """
    if type(a) is not np.ndarray and needs_operator(a, b, bias):
        from metasched.dispatch.torch_op import through_operator

        return through_operator(a, b, bias, out, accumulate, db, autotune)
    return dispatch(a, b, bias, out, accumulate, db, autotune)


def dispatch(
    a: Any, b: Any, bias: Any, out: Any, accumulate: bool, db: Database | Location, autotune: bool
) -> Any:
    key = None if out is not None or accumulate else _likeness(a, b, bias, db)
    if key and not recordings:
        races, run = _shortcuts.get(key, (-1, None))
        if run and races == Database.all_races_added and (c := run(a, b, bias)) is not None:
            return c
    return _checked_product(as_array(a), as_array(b), bias, out, accumulate, db, autotune, key)


def _likeness(a: Any, b: Any, bias: Any, db: Database | Location) -> tuple[Any, ...] | None:
    """Equal for two calls that differ only in their addresses."""
    kinds = type(a), type(b), type(bias), db
    try:
        if kinds[0] is np.ndarray:
            of_bias = None if bias is None else (bias.shape, bias.strides, bias.dtype)
            return kinds, a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype, of_bias
        if a.is_neg() or b.is_neg() or (bias is not None and bias.is_neg()):
            return None
        of_bias = None if bias is None else (bias.shape, bias.stride(), (bias.dtype, bias.device))
        return kinds, a.shape, a.stride(), a.dtype, a.device, b.shape, b.stride(), b.dtype, b.device, of_bias
    except (AttributeError, RuntimeError):  # of another library, or sparse
        return None


def _checked_product(
    a: Any,
    b: Any,
    bias: Any,
    out: Any,
    accumulate: bool,
    db: Database | Location,
    autotune: bool,
    key: tuple[Any, ...] | None,
) -> Any:
    bias, out = (None if each is None else as_array(each) for each in (bias, out))
    arrays, shape = arrays_like(a), check_operands(a, b, bias, out, accumulate)
    if not _tunable(a, b):
        return _deliver(library_product(a, b, bias), out, accumulate)
    races, product = Database.all_races_added, Product.of(arrays, a, b, bias is not None, out, accumulate)
    note_call(product.workload)
    device = "cpu" if arrays.gpu is None else f"cuda:{arrays.gpu}"
    if (kernel := tuned_kernel(product.workload, device, db, autotune)) is None:
        return _deliver(library_product(a, b, bias), out, accumulate)

    if key and shape and (run := _shortcut_for(kernel, product, arrays, a, b, bias, shape)):
        if len(_shortcuts) >= _MAX_SHORTCUTS:
            _shortcuts.clear()
        _shortcuts[key] = races, run
    c = kernel(product.a, product.b, out=product.c, **({} if bias is None else {"bias": bias}))
    if product.c is None:
        return _deliver(c.reshape(shape)[()], out, accumulate)
    return out


def _tunable(a: Any, b: Any) -> bool:
    return bool(known_dtype(a.dtype)) and 0 not in (*a.shape, *b.shape) and getattr(a.dtype, "isnative", True)


def _shortcut_for(
    kernel: Kernel, product: Product, arrays: Arrays, a: Any, b: Any, bias: Any, shape: tuple[int, ...]
) -> Shortcut | None:
    torch, workload = sys.modules.get("torch"), product.workload
    plain = (np.ndarray, *((torch.Tensor, torch.nn.Parameter) if torch else ()))
    if any(type(each) not in plain for each in (a, b, *(() if bias is None else (bias,)))):
        return None
    views = {"a": product.a, "b": product.b, **({} if bias is None else {"bias": bias})}
    viewed = all(arrays.address(x) == arrays.address(view) for x, view in ((a, product.a), (b, product.b)))
    if not viewed or workload.in_type.scaled or not kernel.takes_in_place(views):
        return None
    return shortcut(kernel, workload, arrays, shape)


def _deliver(result: Any, out: Any, accumulate: bool) -> Any:
    if out is None:
        return result
    out[...] = out + result if accumulate else result
    return out
