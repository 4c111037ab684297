"""NumPy arrays and torch tensors, both as NumPy arrays on the host, and the way back."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

from metasched.errors import InputError


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    return torch is not None and isinstance(value, torch.Tensor)


def on_host(name: str, value: Any) -> Any:
    if not _is_tensor(value):
        array = np.asarray(value)
        if isinstance(value, np.ma.MaskedArray) or not np.can_cast(array.dtype, np.float64):
            raise InputError(f"{name} must be a plain NumPy array or torch tensor of real numbers")
        return array
    if value.is_meta:
        raise InputError(f"{name} is on the meta device, and has no values")
    tensor, dtype = value.detach().cpu().resolve_neg(), str(value.dtype).removeprefix("torch.")
    if not hasattr(ml_dtypes, dtype):
        return on_host(name, tensor.numpy())
    # PyTorch hands NumPy none of its short floats, so they travel as integers.
    bits = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
    return tensor.view(bits).numpy().view(getattr(ml_dtypes, dtype))


def like(model: Any, array: Any) -> Any:
    """`array` as a tensor on the model's device, if the model is a tensor."""
    if not _is_tensor(model):
        return array
    torch, bits = sys.modules["torch"], np.ascontiguousarray(array).view(f"i{array.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name)).to(model.device)
