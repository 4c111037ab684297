"""What PyTorch is doing around a call, and what a tensor really is.

PyTorch has no public, cheap way to ask, so this module holds every private name of it that metasched
uses. They are all looked up on import, so a release that drops one fails here and not with a wrong number.
"""

from functools import reduce
from operator import attrgetter, or_
from typing import Any

import torch
import torch._subclasses.functional_tensor
import torch.utils._device
from torch.autograd import forward_ad


def _private(name: str) -> Any:
    try:
        return attrgetter(name)(torch)
    except AttributeError as error:
        raise ImportError(
            f"metasched needs torch.{name}, which PyTorch {torch.__version__} lacks; "
            "upgrade metasched, or install an earlier PyTorch"
        ) from error


jit_tracing = _private("_C._is_tracing")
dispatch_modes = _private("_C._len_torch_dispatch_stack")
any_function_mode = _private("_C._is_torch_function_mode_enabled")
any_autocast = _private("_C._is_any_autocast_enabled")
profiling = _private("_C._autograd._profiler_enabled")
below_autograd = _private("_C._AutoDispatchBelowAutograd")
# Unlike torch.compiler.disable, this does not import Dynamo until the function is called.
hidden_from_dynamo = _private("_disable_dynamo")
# The subclasses that stand in for plain tensors while torch.compile and torch.export trace.
STAND_INS = (
    _private("_subclasses.fake_tensor.FakeTensor"),
    _private("_subclasses.functional_tensor.FunctionalTensor"),
)
_func_transforms = _private("_C._are_functorch_transforms_active")
_function_modes = _private("overrides._get_current_function_mode_stack")
_dispatch_mode = _private("_C._get_dispatch_mode")
_dispatch_keys = _private("_C._dispatch_keys")
_included = _private("_C._dispatch_tls_is_dispatch_key_included")
_Key, _KeySet = _private("_C.DispatchKey"), _private("_C.DispatchKeySet")
_TRACING_MODES = [_private(f"_C._TorchDispatchModeKey.{name}") for name in ("FAKE", "PROXY", "FUNCTIONAL")]
_private("autograd.forward_ad._current_level")
_DefaultDevice = _private("utils._device.DeviceContext")

# Any other dispatch key changes what the memory means: sparse, nested, negated, batched, and so on.
_PLAIN_KEYS = reduce(
    or_,
    (
        _KeySet(getattr(_Key, name))
        for name in ("CPU", "AutogradCPU", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView")
    ),
)


def stream_getter() -> Any:
    """Gives a GPU's current stream. The public function takes microseconds, and CPU builds lack this one."""
    return _private("_C._cuda_getCurrentRawStream")


if hasattr(torch.backends, "fp32_precision"):
    # This sees the old settings too, while the old getters raise once the new API has been used.
    fp32_precision = _private("_C._get_fp32_precision_getter")
else:  # before PyTorch 2.9

    def fp32_precision(backend: str, operation: str) -> str:
        if backend == "cuda":
            return "tf32" if torch.backends.cuda.matmul.allow_tf32 else "ieee"
        return "bf16" if torch.get_float32_matmul_precision() == "medium" else "ieee"


def storage_at(address: int, device: Any, nbytes: int) -> Any:
    """A storage over memory that something else owns."""
    return _private("_C._construct_storage_from_data_pointer")(address, device, nbytes)


def transformed() -> bool:
    """Whether a transform of `torch.func`, or forward-mode differentiation, is under way."""
    return bool(forward_ad._current_level >= 0 or _func_transforms())


def watched() -> bool:
    """Whether anything in PyTorch may want to see or to change a product. This is on every call's path."""
    return bool(
        forward_ad._current_level >= 0
        or _func_transforms()
        or dispatch_modes()
        or any_function_mode()
        or jit_tracing()
        or any_autocast()
        or profiling()
    )


def intercepted() -> bool:
    """Whether a mode expects PyTorch's own operators. A default device is a mode too, but does not."""
    return bool(dispatch_modes()) or any(type(mode) is not _DefaultDevice for mode in _function_modes())


def unobserved() -> bool:
    """Whether no transform or mode is in force, but for a default device."""
    return not (transformed() or intercepted())


def traced() -> bool:
    """Whether a graph is being recorded, or new tensors would have no memory of their own."""
    return bool(
        jit_tracing()
        or _func_transforms()
        or _included(_Key.PreDispatch)
        or (dispatch_modes() and any(_dispatch_mode(key) is not None for key in _TRACING_MODES))
    )


def readable(tensor: Any) -> bool:
    """Whether the tensor's address, shape, strides and dtype say all there is to know of its values."""
    # The difference ignores which backend a key is for, so the keys of the CPU stand for CUDA's too.
    others = _dispatch_keys(tensor) - _PLAIN_KEYS
    if others.highestPriorityTypeId() != _Key.Undefined or not (tensor.is_cpu or tensor.is_cuda):
        return False
    # FSDP frees the storage of a parameter and keeps its shape.
    return bool(tensor.untyped_storage().nbytes() or not tensor.numel())


def has_tangent(tensor: Any) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


# Whether a tensor differs from a plain one that has the same type, shape, strides, dtype and device, and
# an address too. This is much quicker than `readable`. Later releases have no named tensors.
disguised = torch.Tensor.is_neg
if hasattr(torch.Tensor, "has_names"):

    def disguised(tensor: Any) -> Any:
        return tensor.is_neg() or tensor.has_names()
