"""Modules that spell out RMSNorm in up to eight operators, and can call PyTorch's one in their place.

An eager decoding step waits for the host, and there those operators take longer than the products between.
"""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch

from metasched.dispatch.torch_op import needs_gradient
from metasched.runtime.torch_state import any_autocast, jit_tracing, unobserved, watched

_TRACED = "_metasched_norm"


@dataclass(frozen=True)
class Traced:
    """A module's parts by name, and what else held when its `forward` was seen to be an RMSNorm."""

    weight: str
    epsilon: str
    ndim: int
    dtype: Any
    training: bool


class _InOneCall:
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        # The backend fuses the operators as the model wrote them.
        if not torch.compiler.is_compiling() and len(arguments) == 1 and not keywords:
            x, traced = arguments[0], vars(self)[_TRACED]
            weight = self._parameters.get(traced.weight)
            if (
                is_plain_call(x, weight)
                and (x.ndim, x.dtype, self.training) == (traced.ndim, traced.dtype, traced.training)
                and x.shape[-1:] == weight.shape
            ):
                return torch.rms_norm(x, weight.shape, weight, getattr(self, traced.epsilon))
        return super().forward(*arguments, **keywords)  # type: ignore[misc]

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        """No module holds the class under its name."""
        return _new, (type(self).__bases__[1],), self.__getstate__()

    def __prepare_scriptable__(self) -> Any:
        revert_norm(stock := copy.copy(self))
        return stock


@functools.cache
def _in_one_call(stock: type) -> type:
    """It keeps the name, by which transformers knows a norm."""
    return type(stock.__name__, (_InOneCall, stock), {})


def _new(stock: type) -> Any:
    return object.__new__(_in_one_call(stock))


def is_plain_call(x: Any, weight: Any) -> bool:
    """Whether the result would lie as the module's own does, and nothing looks at how it comes about."""
    if type(x) is not torch.Tensor or type(weight) is not torch.nn.Parameter or x.dtype is not weight.dtype:
        return False
    # Of all that may watch, only the profiler and a default device are content with another operator.
    if watched() and (not unobserved() or jit_tracing() or any_autocast()):
        return False
    strided = x.layout is torch.strided and not x.is_nested
    return strided and x.is_contiguous() and not needs_gradient(x, weight, None)


def convert_norm(module: Any, traced: Traced) -> None:
    revert_norm(module)
    module.__class__, vars(module)[_TRACED] = _in_one_call(module.__class__), traced


def revert_norm(module: Any) -> None:
    """Any other module is left alone."""
    if type(module).__bases__[0] is _InOneCall:
        module.__class__ = type(module).__bases__[1]
        del vars(module)[_TRACED]
