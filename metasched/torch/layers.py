"""The layers that run our kernels, and which of a model's modules can become one.

A layer changes class in place, so its parameters, its hooks and the state dict stay as they are.
"""

import sys
from typing import Any

import torch

from metasched.dispatch.torch_product import is_layer, plain
from metasched.dispatch.torch_routing import linear
from metasched.torch.plans import Plan


class TunedLinear(torch.nn.Linear):  # type: ignore[misc]
    """A `Linear` whose product is `metasched.matmul`, or what `optimize` chose for it."""

    __jit_ignored_attributes__ = ("_plan",)
    db: str | None = None
    _plan = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not torch.jit.is_scripting():  # TorchScript compiles nothing under this condition
            if self._plan is None:
                return linear(x, self.weight, self.bias, self.db)
            y = self._plan.product(self, x)
            if y is not None:
                return y
        return torch.nn.functional.linear(x, self.weight, self.bias)


def tuned_classes() -> dict[type, type]:
    """Ours for each stock class. A program that has a `Conv1D` has imported transformers already."""
    classes: dict[type, type] = {torch.nn.Linear: TunedLinear}
    if "transformers.pytorch_utils" in sys.modules:
        from metasched.torch.conv1d import Conv1D, TunedConv1D

        classes[Conv1D] = TunedConv1D
    return classes


def is_linear(layer: Any) -> bool:
    """Whether its weight is [N,K]. That of a `Conv1D` is [K,N]."""
    return isinstance(layer, torch.nn.Linear)


def as_linear(layer: Any) -> Any:
    """The weight, seen as [N,K]."""
    return layer.weight if is_linear(layer) else layer.weight.t()


def convert(layer: Any, db: str | None, plan: Plan | None = None) -> None:
    layer.__class__ = tuned_classes().get(type(layer), type(layer))
    vars(layer).update(db=db, _plan=plan)


def revert(layer: Any) -> None:
    """Any other module is left alone."""
    if type(layer) in tuned_classes().values():
        layer.__class__ = type(layer).__base__
        vars(layer).pop("db", None)
        vars(layer).pop("_plan", None)


def find_layers(model: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """By name: the layers that we can serve, and why not the other modules that multiply by a weight."""
    classes, layers, skipped = tuned_classes(), {}, {}
    for name, module in model.named_modules():
        if type(module) in classes or type(module) in classes.values():
            if reason := _why_not(module):
                skipped[name] = reason
            else:
                layers[name] = module
        elif isinstance(module, tuple(classes)):
            skipped[name] = f"{type(module).__name__} is a subclass, which may compute something else"
        elif not isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and any(
            not torch.nn.parameter.is_lazy(each) and each.ndim > 1
            for each in module.parameters(recurse=False)
        ):
            skipped[name] = f"{type(module).__name__} is neither Linear nor Conv1D"
    return layers, skipped


def _why_not(layer: Any) -> str | None:
    weight = layer.weight
    if "forward" in vars(layer):
        return "another library has replaced its forward"
    if weight.device.type not in ("cpu", "cuda"):
        return f"its weight is on the device {weight.device}"
    if not plain(weight, layer.bias):
        return f"its weight is a {type(weight).__name__} that is no plain tensor"
    if not weight.numel() or not is_layer(as_linear(layer), layer.bias):
        return f"its weight is {weight.dtype} {list(weight.shape)}, or its bias is not one row"
    return None
