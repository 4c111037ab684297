"""What a kernel needs to know of NumPy arrays and of torch tensors."""

import sys
from typing import Any, Protocol

import numpy as np

from metasched.errors import InputError
from metasched.runtime.artifact import TORCH_THREADS
from metasched.target import Target
from metasched.workload import Operand


class OperandError(InputError, RuntimeError):
    """Operands that do not go together. NumPy raises ValueError for those, and PyTorch RuntimeError."""


class Arrays(Protocol):
    gpu: int | None  # where they are

    def check(self, operand: Operand, array: Any) -> None:
        """Raises unless `array` is of this kind, on this device and of the operand's dtype."""

    def address(self, array: Any) -> int: ...
    def byte_strides(self, array: Any) -> tuple[int, ...]: ...
    def allocate(self, operand: Operand) -> Any: ...
    def filled(self, operand: Operand, value: float) -> Any: ...
    def copy(self, destination: Any, source: Any) -> None: ...
    def stream(self) -> int: ...


def arrays_like(array: Any) -> Arrays:
    if isinstance(array, np.ndarray):
        return NumpyArrays()
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    if torch is not None and isinstance(array, torch.Tensor):
        return TorchArrays(torch, array.device)
    raise InputError(f"a kernel takes NumPy arrays or torch tensors, not {type(array).__name__}")


def check_reachable(arrays: Arrays, target: Target) -> None:
    """NumPy arrays can go to any device, and tensors must be there."""
    if arrays.gpu is not None and (target.kind, target.index) != ("cuda", arrays.gpu):
        raise InputError(f"the operands are on cuda:{arrays.gpu}; load the kernel with that target")
    if arrays.gpu is None and target.kind == "cuda" and not isinstance(arrays, NumpyArrays):
        raise InputError(f"the tensors are on the CPU, and this kernel runs on cuda:{target.index}")


def check_readable(name: str, array: Any, written: bool = False) -> None:
    """Raises unless a kernel that is given the address of this array or tensor gets its meaning right."""
    if isinstance(array, np.ndarray):
        # A subclass with arithmetic of its own, such as units, keeps part of its meaning elsewhere.
        if type(array) is not np.ndarray and (
            isinstance(array, np.ma.MaskedArray)
            or type(array).__array_ufunc__ is not np.ndarray.__array_ufunc__
        ):
            raise OperandError(
                f"{name} is a {type(array).__name__}; pass a plain array, or use metasched.matmul"
            )
        return
    from metasched.runtime import torch_state

    if torch_state.traced():
        raise OperandError("PyTorch cannot trace or transform a loaded kernel; use metasched.matmul")
    if not torch_state.readable(array) or torch_state.has_tangent(array):
        raise OperandError(
            f"{name} is not a plain tensor: it is sparse, nested, named, dual, lazily negated or without "
            "memory of its own; pass a plain one, or use metasched.matmul"
        )
    torch = sys.modules["torch"]
    if written and array.is_inference() and not torch.is_inference_mode_enabled():
        raise OperandError(f"{name} was made in inference mode, and can be written only there; pass a clone")
    if written and array.grad_fn is not None and torch.is_grad_enabled():
        raise OperandError(f"{name} is part of an autograd graph, which cannot follow a kernel's writes")


def mark_written(array: Any) -> None:
    """Lets autograd notice that a tensor which it saved has changed."""
    if not isinstance(array, np.ndarray) and not array.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(array)


def _wrong_dtype(name: str, found: Any, operand: Operand) -> InputError:
    return InputError(f"{name} has dtype {found}, and this kernel takes {operand.dtype.name}")


class NumpyArrays:
    gpu: int | None = None

    def check(self, operand: Operand, array: Any) -> None:
        name = operand.label
        if not isinstance(array, np.ndarray):
            raise InputError(f"{name} is a {type(array).__name__}, among NumPy arrays; use one kind")
        check_readable(name, array)
        if array.dtype != operand.dtype.numpy:
            raise _wrong_dtype(name, array.dtype, operand)
        if operand.written and not array.flags.writeable:
            raise InputError(f"{name} is read-only, and this kernel writes to it")

    def address(self, array: Any) -> int:
        return int(array.__array_interface__["data"][0])

    def byte_strides(self, array: Any) -> tuple[int, ...]:
        return tuple(array.strides)

    def allocate(self, operand: Operand) -> Any:
        strides = [stride * operand.dtype.size for stride in operand.steps]
        memory = np.empty(operand.span_bytes, np.uint8)
        return np.ndarray(operand.shape, operand.dtype.numpy, memory, strides=strides)

    def filled(self, operand: Operand, value: float) -> Any:
        array = self.allocate(operand)
        array[...] = value
        return array

    def copy(self, destination: Any, source: Any) -> None:
        destination[...] = source.reshape(destination.shape)

    def stream(self) -> int:
        return 0


class TorchArrays:
    def __init__(self, torch: Any, device: Any) -> None:
        if device.type not in ("cpu", "cuda"):
            raise InputError(f"tensors on {device} are not supported")
        self.torch, self.device = torch, device
        self.gpu: int | None = device.index if device.type == "cuda" else None

    def check(self, operand: Operand, array: Any) -> None:
        name = operand.label
        if not isinstance(array, self.torch.Tensor):
            raise InputError(f"{name} is a {type(array).__name__}, among torch tensors; use one kind")
        check_readable(name, array, operand.written)
        if array.device != self.device:
            raise InputError(f"{name} is on {array.device}, and other operands are on {self.device}")
        if array.dtype != getattr(self.torch, operand.dtype.name):
            raise _wrong_dtype(name, array.dtype, operand)

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def byte_strides(self, array: Any) -> tuple[int, ...]:
        size = array.element_size()
        return tuple(stride * size for stride in array.stride())

    def allocate(self, operand: Operand) -> Any:
        dtype = getattr(self.torch, operand.dtype.name)
        return self.torch.empty_strided(operand.shape, operand.steps, dtype=dtype, device=self.device)

    def filled(self, operand: Operand, value: float) -> Any:
        return self.allocate(operand).fill_(value)

    def copy(self, destination: Any, source: Any) -> None:
        destination.detach().copy_(source.detach().reshape(destination.shape))

    def stream(self) -> int:
        if self.gpu is None:
            return TORCH_THREADS
        return int(self.torch.cuda.current_stream(self.device).cuda_stream)
