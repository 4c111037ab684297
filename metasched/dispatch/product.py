"""The product of two arrays, by the fastest implementation that has been measured for it."""

import sys
from typing import Any

import numpy as np

from metasched.database.store import Database, Location
from metasched.dispatch.recording import note_call
from metasched.dispatch.selection import tuned_kernel
from metasched.dispatch.views import Product, as_array, result_shape
from metasched.errors import InputError, NotTunedError
from metasched.runtime.arrays import arrays_like
from metasched.workload import DType, dtype_of


def matmul(a: Any, b: Any, *, db: Database | Location = None, autotune: bool = False) -> Any:
    """`numpy.matmul` for NumPy arrays, torch tensors and other DLPack tensors of one dtype and device.

    int8 gives int32, and fp8 gives bfloat16. A workload that `db` does not hold is tuned with `autotune`;
    otherwise it goes to the array's own library, with one warning that names the command to tune it.
    """
    a, b = as_array(a), as_array(b)
    arrays, other = arrays_like(a), arrays_like(b)
    if type(arrays) is not type(other) or arrays.gpu != other.gpu:
        raise InputError(f"a is {_whereabouts(a)} and b is {_whereabouts(b)}; move one of them")
    if a.dtype != b.dtype:
        raise InputError(f"a has dtype {a.dtype} and b has {b.dtype}; convert one of them")
    shape = result_shape(a, b)
    try:
        dtype = dtype_of(a.dtype)
    except InputError:
        return a @ b  # nothing could be tuned for it
    if 0 in a.shape or 0 in b.shape or not getattr(a.dtype, "isnative", True):
        return _fall_back(a, b, dtype)
    if not isinstance(a, np.ndarray) and _needs_operator(a, b):
        from metasched.dispatch.torch_op import differentiable_matmul

        return differentiable_matmul(a, b, db, autotune)

    product = Product.of(arrays, a, b)
    note_call(product.workload)
    kernel = tuned_kernel(
        product.workload, "cpu" if arrays.gpu is None else f"cuda:{arrays.gpu}", db, autotune
    )
    if kernel is None:
        return _fall_back(a, b, dtype)
    return kernel(product.a, product.b).reshape(shape)[()]


def _whereabouts(array: Any) -> str:
    return "a NumPy array" if isinstance(array, np.ndarray) else f"a tensor on {array.device}"


def _needs_operator(a: Any, b: Any) -> bool:
    torch = sys.modules["torch"]
    return bool(torch.is_grad_enabled() and (a.requires_grad or b.requires_grad))


def _fall_back(a: Any, b: Any, dtype: DType) -> Any:
    """The array's own product where that sums as widely as ours; else the same on widened operands."""
    wide, out = dtype.accumulator, dtype_of(dtype.default_out_name)
    if isinstance(a, np.ndarray):
        product = np.matmul(a.astype(wide.numpy, copy=False), b.astype(wide.numpy, copy=False))
        return product.astype(out.numpy, copy=False)
    torch = sys.modules["torch"]
    if dtype.is_float and not dtype.scaled:
        return a @ b
    if dtype.size == 1:  # float64 holds these sums exactly, and PyTorch multiplies it on every device
        product = a.double() @ b.double()
        return (product if dtype.is_float else product.long()).to(getattr(torch, out.name))
    if a.is_cuda:
        raise NotTunedError(f"no library multiplies {dtype.name} on a GPU; tune it, or pass autotune=True")
    return (a.long() @ b.long()).to(a.dtype)
