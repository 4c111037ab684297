"""A quantised layer's `weight`.

Models do not only call their layers. Many cast an input to `layer.weight.dtype`, and some, such as Mamba,
multiply by `layer.weight` themselves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate

from metasched.errors import InputError
from metasched.quantization import PackedWeight


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LayerWeight(PackedWeight):
    """For PyTorch's functions and a tensor's methods, it stands for the decoded weight."""

    dtype: Any  # the model's
    dense: Callable[[], Any]

    requires_grad, ndim = False, 2

    def __post_init__(self) -> None:
        """The layer's weight was checked when it was packed, and T5 asks for it at every call."""

    @property
    def device(self) -> Any:
        return self.data.device

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        given = *arguments, *keywords.values()
        if any(isinstance(each, torch.dtype | torch.Tensor) for each in given):
            return self._tensor("to").to(*arguments, **keywords)
        return super().to(*arguments, **keywords)

    def _tensor(self, operation: str) -> Any:
        if operation.endswith("_") and not operation.endswith("__"):
            raise InputError(f"a quantised weight cannot be changed in place, as by {operation}")
        return self.dense().to(self.device)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"a quantised weight has no attribute {name!r}")
        return getattr(self._tensor(name), name)

    def __getitem__(self, index: Any) -> Any:
        return self._tensor("__getitem__")[index]

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        first = next(iter((*arguments, *(keywords or {}).values())))

        def decoded(each: Any) -> Any:
            if not isinstance(each, cls):
                return each
            # `x.add_(weight)` changes x, and `torch.nn.init.normal_(weight)` the weight.
            return each._tensor(function.__name__ if each is first else "")

        return function(*map_aggregate(arguments, decoded), **map_aggregate(keywords or {}, decoded))
