"""Takes in the operands of `metasched.matmul`, and refuses those that do not go together."""

import importlib
from typing import Any

import numpy as np

from metasched.errors import InputError
from metasched.runtime.arrays import OperandError
from metasched.workload import known_dtype

_DLPACK_CPU = 1


def is_tensor(operand: Any) -> bool:
    """Also true of what stands in for a tensor, such as a proxy of `torch.fx`."""
    return hasattr(type(operand), "__torch_function__")


def as_array(operand: Any) -> Any:
    """Other libraries' tensors are taken without a copy: by NumPy on the CPU, and by PyTorch on a GPU."""
    if type(operand) is np.memmap:  # only its place differs from a plain array's
        return np.asarray(operand)
    if operand is None or isinstance(operand, np.ndarray) or is_tensor(operand):
        return operand
    if not hasattr(operand, "__dlpack__"):
        return operand if hasattr(operand, "__array_ufunc__") else np.asarray(operand)
    if operand.__dlpack_device__()[0] == _DLPACK_CPU:
        return np.from_dlpack(operand)
    try:
        return importlib.import_module("torch").from_dlpack(operand)
    except ImportError as error:
        raise InputError("GPU tensors of other libraries are read through PyTorch; install it") from error


def batch_shape(left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...]:
    if len(right) <= 2:  # NumPy takes several microseconds
        return left[:-2]
    try:
        return np.broadcast_shapes(left[:-2], right[:-2])
    except ValueError as error:
        raise OperandError(f"the batch dimensions of {left} and {right} do not broadcast") from error


def result_shape(a: Any, b: Any) -> tuple[int, ...]:
    left, right = tuple(a.shape), tuple(b.shape)
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise OperandError(f"cannot multiply the shapes {left} and {right}")
    return (*batch_shape(left, right), *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))


def check_operands(a: Any, b: Any, bias: Any, out: Any, accumulate: bool) -> tuple[int, ...]:
    """Returns the shape of the result."""
    for name, other in (("b", b), ("bias", bias), ("out", out)):
        if other is not None and _whereabouts(other) != _whereabouts(a):
            raise OperandError(
                f"a is {_whereabouts(a)} and {name} is {_whereabouts(other)}; move one of them"
            )
    if a.dtype != b.dtype:
        raise OperandError(f"a has dtype {a.dtype} and b has {b.dtype}; convert one of them")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise OperandError("out is read-only")
    shape = result_shape(a, b)
    if bias is not None and b.ndim < 2:
        raise OperandError("a bias needs b to be a matrix")
    if is_tensor(out) and not out.numel() and not accumulate:
        out.resize_(shape)  # as torch.matmul does
    for name, other, wanted in (("bias", bias, shape[-1:]), ("out", out, shape)):
        if other is not None and (tuple(other.shape), dtype_name(other)) != (wanted, result_dtype(a)):
            raise OperandError(
                f"{name} must have shape {wanted} and dtype {result_dtype(a)}, "
                f"not {tuple(other.shape)} and {dtype_name(other)}"
            )
    return shape


def _whereabouts(array: Any) -> str:
    return "a NumPy array" if isinstance(array, np.ndarray) else f"a tensor on {array.device}"


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def result_dtype(a: Any) -> str:
    return dtype.default_out_name if (dtype := known_dtype(a.dtype)) else dtype_name(a)
