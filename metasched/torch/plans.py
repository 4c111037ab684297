"""What `optimize` decided for a layer, and how a call of that layer follows it.

Each function here returns None for a call that PyTorch should compute.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

import torch

from metasched.dispatch.torch_op import autocast, dense, needs_gradient
from metasched.dispatch.torch_product import PLAIN_TYPES, is_layer, plain
from metasched.runtime import torch_state
from metasched.runtime.torch_state import jit_tracing, watched
from metasched.torch.fused_op import fused, multiply
from metasched.torch.launching import run_kernel

Spans = tuple[tuple[int, int], ...]  # the least and the most rows of each

_Tensor, _is_dynamo_compiling = torch.Tensor, torch.compiler.is_dynamo_compiling
_linear, _Parameter = torch.nn.functional.linear, torch.nn.Parameter
_MOST_WASTED = 3


def _within(rows: int, spans: Spans) -> bool:
    for least, most in spans:  # noqa: SIM110 (a generator takes three times as long)
        if least <= rows <= most:
            return True
    return False


def _version(tensor: Any) -> int | None:
    """Tensors of inference mode do not count their changes."""
    return None if tensor.is_inference() else tensor._version


@dataclass(eq=False)
class SharedInput:
    """Layers that are given the same input in turn. The first computes for all, and the rest collect."""

    # The layers' own tables of parameters. Holding the layers would make a cycle, which frees memory late.
    members: list[dict[str, Any]]
    spans: Spans
    # Whether a run of the model showed that nothing changes the input between the layers' calls.
    observed: bool
    waiting: tuple[Any, ...] | None = field(default=None, repr=False)
    wasted: int = 0  # calls in a row whose results were not all collected

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"waiting": None}

    def product(self, place: int, x: Any, weight: Any, db: str | None) -> Any:
        state = get_ident(), _version(x)
        if place:
            waiting = self.waiting
            if waiting is None or waiting[0] is not x or place not in waiting[1]:
                return None
            y, its_weight, version = waiting[1].pop(place)
            if not waiting[1]:
                self.waiting, self.wasted = None, 0
            return y if its_weight is weight and state == waiting[2] and version == _version(weight) else None
        if self.waiting is not None:
            self.waiting, self.wasted = None, self.wasted + 1
        if self.wasted >= _MOST_WASTED or (state[1] is None and not self.observed):
            return None
        weights, biases = [], []
        for member in self.members:  # comprehensions take twice as long
            weights.append(its_weight := member.get("weight"))
            if (bias := member.get("bias")) is not None:
                biases.append(bias)
            if type(its_weight) is not _Parameter or not (bias is None or type(bias) is _Parameter):
                return None
        if weights[0] is not weight:
            return None
        joined = run_kernel(x.contiguous(), weights, True, "bias" if biases else "", biases, db)
        if joined is None:
            return None
        # Unlike those of `split`, these views may be changed in place whatever autograd does later.
        parts = joined.unsafe_split_with_sizes([each.shape[0] for each in weights], -1)  # type: ignore[union-attr]
        rest = {at: (parts[at], weights[at], _version(weights[at])) for at in range(1, len(parts))}
        self.waiting = x, rest, state
        return parts[0]


@dataclass(eq=False)
class Plan:
    """The numbers of input rows at which a layer runs our kernels."""

    k: int
    linear: bool  # its weight is [N,K], and not [K,N]
    inference: Spans = ()
    training: Spans = ()  # where a gradient is needed
    shared: SharedInput | None = None
    place: int = 0  # among the layers that share an input
    anywhere: Spans = ()  # all of the above together, so that a miss is found at once

    def product(self, layer: Any, x: Any) -> Any:
        if _is_dynamo_compiling():
            return self._compiled(layer, x)
        if type(x) is not _Tensor or jit_tracing():
            return None
        try:  # `layer.weight` takes as long as all the checks of a miss, so this pays for them
            weight, bias = layer._parameters["weight"], layer._parameters["bias"]
        except KeyError:  # pruning and weight norm make them plain attributes
            weight, bias = layer.weight, layer.bias
        if not _within(rows := x.numel() // self.k, self.anywhere):
            return _linear(x, weight, bias) if self.linear else None
        db = layer.db
        if type(weight) not in PLAIN_TYPES or type(bias) not in PLAIN_TYPES or x.layout is not torch.strided:
            return None
        if not watched():
            return self._unwatched(rows, x, weight, bias, db)
        if not torch_state.unobserved() or not plain(x, weight, bias):
            return None
        if torch.is_autocast_enabled(kind := x.device.type):
            if weight.dtype is not torch.get_autocast_dtype(kind):
                if not _within(rows, self.training if needs_gradient(x, weight, bias) else self.inference):
                    return None
                # On a GPU, autocast casts for einsum too, from its store of the weights that it has cast.
                weight = torch.einsum("...->...", weight)
            x, weight, bias = autocast(kind, x, weight, bias)
        with (
            torch.profiler.record_function("metasched::matmul") if torch_state.profiling() else nullcontext()
        ):
            return self._unwatched(rows, x, weight, bias, db)

    def _unwatched(self, rows: int, x: Any, weight: Any, bias: Any, db: str | None) -> Any:
        if needs_gradient(x, weight, bias):
            if _within(rows, self.training) and plain(x, weight, bias) and self._fits(x, weight, bias):
                return _WithGradients.apply(x, weight, bias, self.linear, db)
            return None
        shared = self.shared
        y = shared.product(self.place, x, weight, db) if shared and _within(rows, shared.spans) else None
        if y is not None:
            return y
        if not _within(rows, self.inference):
            return None
        return run_kernel(x.contiguous(), (weight,), self.linear, *_epilogue(bias), db)

    def _fits(self, x: Any, weight: Any, bias: Any) -> bool:
        stored = weight if self.linear else weight.t()
        alike = x.dtype == weight.dtype and (bias is None or bias.dtype == x.dtype)
        return bool(alike and is_layer(stored, bias) and x.ndim and x.shape[-1] == stored.shape[1])

    def _compiled(self, layer: Any, x: Any) -> Any:
        """Dynamo traces this. Our backend turns the operator back into a product, and decides again."""
        weight, bias = layer.weight, layer.bias
        if not dense(x, weight, bias) or torch_state.transformed() or needs_gradient(x, weight, bias):
            return None
        rows, certain = x.numel() // self.k, torch.fx.experimental.symbolic_shapes.statically_known_true
        if all(certain(rows < least) or certain(rows > most) for least, most in self.inference):
            return None
        if torch.is_autocast_enabled(x.device.type):
            x, weight, bias = autocast(x.device.type, x, weight, bias)
        if not self._fits(x, weight, bias):
            return None
        epilogue, operands = _epilogue(bias)
        y = fused(x.reshape(-1, x.shape[-1]), [weight], self.linear, epilogue, list(operands), layer.db, None)
        return y.view(*x.shape[:-1], y.shape[-1])


def _epilogue(bias: Any) -> tuple[str, Sequence[Any]]:
    return ("", ()) if bias is None else ("bias", (bias,))


def gradient_factors(x: Any, weight: Any, gradient: Any, linear: bool) -> list[tuple[Any, Any]]:
    """The products that give the gradients of a matrix x and of the weight, each laid out as its owner."""
    return [
        (gradient, weight if linear or weight is None else weight.t()),
        (gradient.t(), x) if linear or x is None else (x.t(), gradient),
    ]


class _WithGradients(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, linear: bool, db: str | None) -> Any:
        # As in PyTorch, an operand that no gradient needs is not kept.
        ctx.save_for_backward(
            x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None
        )
        ctx.settings = x.shape, linear, db
        # Autograd forbids changing a returned view in place, and `detach` gives a tensor that is none.
        return multiply(x.contiguous(), (weight,), linear, *_epilogue(bias), db).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        (x, weight), (shape, linear, db) = ctx.saved_tensors, ctx.settings
        gradient = gradient.reshape(-1, gradient.shape[-1]).contiguous()
        x = None if x is None else x.reshape(-1, shape[-1]).contiguous()
        ours = not torch.is_grad_enabled() and torch_state.unobserved() and plain(gradient, x, weight)
        for_x, for_weight = (
            None if b is None else multiply(a, (b,), False, "", (), db) if ours else a @ b
            for a, b in gradient_factors(x, weight, gradient, linear)
        )
        for_bias = gradient.sum(0) if ctx.needs_input_grad[2] else None
        return None if for_x is None else for_x.view(shape), for_weight, for_bias, None, None
