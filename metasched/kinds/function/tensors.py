"""What a function's kernel needs of NumPy arrays and of torch tensors, beyond a matmul's."""

from typing import Any

import numpy as np

from metasched.errors import InputError
from metasched.runtime.arrays import TorchArrays, arrays_like, check_readable
from metasched.runtime.artifact import GPU_ALIGNMENT
from metasched.workload.function import ELEMENT_BYTES, Parameter


class Tensors:
    """Of the kind and on the device of an example."""

    def __init__(self, example: Any) -> None:
        self.arrays = arrays_like(example)
        self._torch = self.arrays if isinstance(self.arrays, TorchArrays) else None
        self._kind: Any = self._torch.torch.Tensor if self._torch else np.ndarray

    def _dtype(self, parameter: Parameter) -> Any:
        return getattr(self._torch.torch, parameter.dtype) if self._torch else parameter.numpy

    def check(self, parameter: Parameter, array: Any) -> None:
        name = parameter.name
        if not isinstance(array, self._kind):
            raise InputError(
                f"{name} is a {type(array).__name__}; pass NumPy arrays only, or torch tensors only"
            )
        if self._torch and array.device != self._torch.device:
            raise InputError(f"{name} is on {array.device}, and other operands are on {self._torch.device}")
        check_readable(name, array, parameter.written)
        if array.dtype != self._dtype(parameter):
            raise InputError(f"{name} has dtype {array.dtype}, and this kernel takes {parameter.dtype}")
        if tuple(array.shape) != parameter.shape:
            raise InputError(
                f"{name} has shape {tuple(array.shape)}, and this kernel takes {parameter.shape}"
            )
        if parameter.written and not self._torch and not array.flags.writeable:
            raise InputError(f"{name} is read-only, and this kernel writes to it")

    def usable(self, parameter: Parameter, array: Any) -> bool:
        """Whether the kernel can take it where it lies."""
        alignment = ELEMENT_BYTES[parameter.dtype] if self.arrays.gpu is None else GPU_ALIGNMENT
        dense = array.is_contiguous() if self._torch else array.flags.c_contiguous
        return bool(dense) and self.arrays.address(array) % alignment == 0

    def filled(self, parameter: Parameter, value: Any) -> Any:
        if self._torch:
            dtype, device = self._dtype(parameter), self._torch.device
            return self._torch.torch.full(parameter.shape, value, dtype=dtype, device=device)
        dtype = parameter.numpy
        return np.full(parameter.shape, value, dtype) if value else np.zeros(parameter.shape, dtype)

    def copied(self, array: Any) -> Any:
        if self._torch:
            return array.detach().clone(memory_format=self._torch.torch.contiguous_format)
        return np.array(array, order="C")

    def least_and_greatest(self, array: Any) -> tuple[int, int]:
        """On the CPU."""
        values = array.numpy() if self._torch else array
        return int(values.min()), int(values.max())
