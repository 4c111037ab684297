"""What runs for a workload that has no record: the product of the arrays' own library."""

import sys
from typing import Any

import numpy as np

from metasched.errors import NotTunedError
from metasched.workload import dtype_of, known_dtype


def library_product(a: Any, b: Any, bias: Any) -> Any:
    """As it is where it sums as widely as our kernels do; else on widened operands."""
    if (dtype := known_dtype(a.dtype)) is None:
        return _plus(a @ b, bias)
    wide, out = dtype.accumulator, dtype_of(dtype.default_out_name)
    if isinstance(a, np.ndarray):
        product = np.matmul(a.astype(wide.numpy, copy=False), b.astype(wide.numpy, copy=False))
        return _plus(product, bias).astype(out.numpy, copy=False)
    torch = sys.modules["torch"]
    if dtype.is_float and not dtype.scaled:
        return torch.nn.functional.linear(a, b.T, bias) if b.ndim == 2 else _plus(a @ b, bias)
    if dtype.size == 1:  # float64 holds these sums exactly, and PyTorch multiplies it on every device
        product = _plus(a.double() @ b.double(), bias)
        return (product if dtype.is_float else product.long()).to(getattr(torch, out.name))
    if a.is_cuda:
        raise NotTunedError(f"no library multiplies {dtype.name} on a GPU; tune it, or pass autotune=True")
    return _plus(a.long() @ b.long(), None if bias is None else bias.long()).to(a.dtype)


def _plus(product: Any, bias: Any) -> Any:
    return product if bias is None else product + bias
