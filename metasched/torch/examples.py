"""Runs a model on the user's example without leaving a mark on it, and compares what two runs gave."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch

from metasched.errors import InputError
from metasched.torch.timing import wall_seconds

_GRADIENTS_COMPARED = 4


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, each.name) for each in fields(value)])


def _fresh(value: Any) -> Any:
    """A model may change its inputs, as it does a key-value cache, so each run gets a copy."""
    stand_ins = {
        id(each): each.detach().clone().requires_grad_(each.requires_grad) for each in tensors_in(value)
    }
    try:
        return copy.deepcopy(value, stand_ins)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"the example inputs cannot be copied ({error}); pass a function that runs the model"
        ) from error


def _takes_the_model(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


@dataclass(frozen=True)
class Outputs:
    first: list[Any]  # of the model's first call, before any choice of token can make two runs part
    last: list[Any]  # what the example returned, and some gradients


class Example:
    """A tensor, a tuple of arguments, a dict of keyword arguments, or a function that runs the model."""

    def __init__(self, model: Any, inputs: Any, backward: bool = False) -> None:
        if isinstance(inputs, str) or not (
            callable(inputs) or isinstance(inputs, torch.Tensor | Mapping | Sequence)
        ):
            raise InputError(
                "example_inputs is a tensor, a tuple, a dict or a function that runs the model, "
                f"not a {type(inputs).__name__}"
            )
        self.model, self._inputs, self.backward = model, inputs, backward
        self.devices = {each.device for each in model.parameters()}
        self._buffers: list[tuple[Any, Any]] = []

    @contextmanager
    def preserving(self) -> Iterator[None]:
        """Batch-norm statistics, gradients and random generators are afterwards what they were."""
        gradients = [(each, each.grad) for each in self.model.parameters()]
        # No run changes packed weights, and a copy would double a quantised model's memory.
        changing = (each for name, each in self.model.named_buffers() if not name.endswith("packed_v1"))
        self._buffers = [(each, each.clone()) for each in changing]
        try:
            with torch.random.fork_rng([each for each in self.devices if each.type == "cuda"]):
                yield
        finally:
            self._reset()
            for parameter, gradient in gradients:
                parameter.grad = gradient

    def _reset(self) -> None:
        for buffer, saved in self._buffers:
            with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                buffer.data.copy_(saved)
        for parameter in self.model.parameters():
            parameter.grad = None

    def prepared(self) -> Callable[[], Any]:
        """One run, with all that should not be timed done already. Each draws the same random numbers."""
        self._reset()
        torch.default_generator.manual_seed(0)
        for gpu in (each for each in self.devices if each.type == "cuda"):
            torch.cuda.default_generators[gpu.index].manual_seed(0)
        function, inputs = self.model, self._inputs
        arguments: Sequence[Any] = ()
        keywords = {}
        if isinstance(inputs, Mapping):
            keywords = _fresh(dict(inputs))
        elif callable(inputs):
            function, arguments = inputs, [self.model] * _takes_the_model(inputs)
        else:
            arguments = _fresh([inputs] if isinstance(inputs, torch.Tensor) else list(inputs))

        def run() -> Any:
            with torch.set_grad_enabled(self.backward):
                result = function(*arguments, **keywords)
                if self.backward and all(each.grad is None for each in self.model.parameters()):
                    _loss(result).backward()
            return result

        return run

    def seconds(self) -> float:
        return wall_seconds(self.prepared(), self.devices)

    def outputs(self) -> Outputs:
        calls: list[list[Any]] = []

        def keep_first(_module: Any, _arguments: Any, output: Any) -> None:
            if not calls:
                calls.append([each.detach().clone() for each in tensors_in(output)])

        with self.model.register_forward_hook(keep_first):
            last = [each.detach().clone() for each in tensors_in(self.prepared()())]
        # Those of the first layers have passed through all the others.
        gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
        if some := [each.flatten().cpu() for each in gradients[:_GRADIENTS_COMPARED] if not each.is_sparse]:
            last.append(torch.cat(some))
        return Outputs(calls[0] if calls else [], last)


def _loss(result: Any) -> Any:
    """The model's own loss if it gives one, and otherwise any number that depends on its output."""
    found = [each for each in tensors_in(result) if each.requires_grad]
    if not found:
        raise InputError("backward=True needs an output with a gradient; is every parameter frozen?")
    scalars = [each for each in found if not each.ndim]
    return scalars[0] if scalars else (found[0] * torch.randn_like(found[0])).sum()


def difference(expected: Sequence[Any], found: Sequence[Any]) -> float:
    """The largest error among these tensors, as a fraction of its norm. Integers must be equal."""
    if [(each.shape, each.dtype) for each in expected] != [(each.shape, each.dtype) for each in found]:
        return math.inf
    worst = 0.0
    for old, new in zip(expected, found, strict=True):
        if not (old.is_floating_point() or old.is_complex()):
            worst = worst if torch.equal(old, new) else math.inf
        elif not torch.equal(finite := old.isfinite(), new.isfinite()):
            return math.inf
        else:
            wide = torch.promote_types(old.dtype, torch.float32)
            old, new = (each.where(finite, 0).to(wide) for each in (old, new))
            if error := float((old - new).norm()):
                worst = max(worst, error / max(float(old.norm()), float(new.norm())))
    return worst
