"""The product by the arrays' own library, for whatever no kernel of ours serves."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from metasched.errors import NotTunedError
from metasched.workload import dtype_of, known_dtype


def numpy_product(a: Any, b: Any, bias: Any) -> Any:
    """Narrow dtypes are widened first, so that the sums are as wide as those of our kernels."""
    alike = isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.dtype == b.dtype
    if not alike or (dtype := known_dtype(a.dtype)) is None:
        # With this None, a class asks NumPy to leave the operators to it.
        opted_out = any(getattr(each, "__array_ufunc__", True) is None for each in (a, b))
        return _plus(a @ b, bias) if opted_out else _numpy_as_it_is(a, b, bias)
    wide, out = dtype.accumulator.numpy, dtype_of(dtype.default_out_name).numpy
    if wide == a.dtype:
        return _numpy_as_it_is(a, b, bias)
    return _plus(np.matmul(a.astype(wide), b.astype(wide)), bias).astype(out, copy=False)


def torch_product(a: Any, b: Any, bias: Any) -> Any:
    """Uses only PyTorch's own operators, so every tracer, transform and subclass can follow it."""
    import torch

    dtype: Any = getattr(a, "dtype", None)
    if dtype != getattr(b, "dtype", None) or dtype not in widened_by_torch():
        return _torch_as_it_is(a, b, bias)
    if dtype.itemsize == 1:  # float64 holds these sums exactly, and PyTorch multiplies it on every device
        product = _plus(a.double() @ b.double(), bias)
        return product.to(torch.bfloat16) if dtype.is_floating_point else product.long().int()
    if a.is_cuda:
        name = dtype_of(dtype).name
        raise NotTunedError(f"no library multiplies {name} on a GPU; tune it, or pass autotune=True")
    return _plus(a.long() @ b.long(), None if bias is None else bias.long()).to(dtype)


def widened_by_torch() -> tuple[Any, ...]:
    """The dtypes that our kernels multiply, and that `torch.matmul` refuses or lets overflow."""
    import torch

    return torch.int8, torch.float8_e4m3fn, torch.int32, torch.uint32


def library_call(a: Any, b: Any, bias: Any) -> Callable[[Any, Any, Any], Any]:
    """The shortest way to the library for plain operands like these."""
    if isinstance(a, np.ndarray):
        return _numpy_as_it_is if a.dtype in (np.float32, np.float64) else numpy_product
    if a.dtype in widened_by_torch():
        return torch_product
    torch, matrices = sys.modules["torch"], a.ndim == b.ndim == 2
    matmul, addmm = torch.mm if matrices else torch.matmul, torch.addmm
    if bias is None:
        return lambda a, b, bias: matmul(a, b)
    return (lambda a, b, bias: addmm(bias, a, b)) if matrices else _torch_as_it_is


def deliver(result: Any, out: Any, accumulate: bool) -> Any:
    if out is None:
        return result
    if accumulate:
        result = out + result
    if hasattr(out, "copy_"):
        out.copy_(result)
    else:
        out[...] = result
    return out


def _numpy_as_it_is(a: Any, b: Any, bias: Any) -> Any:
    return np.matmul(a, b) if bias is None else np.add(np.matmul(a, b), bias)


def _torch_as_it_is(a: Any, b: Any, bias: Any) -> Any:
    import torch

    if bias is None:
        return torch.matmul(a, b)
    if b.ndim == 2 and a.layout == b.layout == torch.strided:
        return torch.nn.functional.linear(a, b.t(), bias)  # it rounds once, after the bias
    product = torch.matmul(a, b)
    return product + bias.to(product.dtype)  # autocast may have narrowed the product


def _plus(product: Any, bias: Any) -> Any:
    return product if bias is None else product + bias
