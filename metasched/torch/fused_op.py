"""`torch.ops.metasched.fused`: a product with its epilogue, as compiled graphs call it. It has no gradient.

The kernel is chosen at each call, so one graph serves every M, and computes the same where none is tuned.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from metasched.runtime.torch_state import hidden_from_dynamo
from metasched.torch.launching import Fusion, run_kernel
from metasched.workload.epilogue import Step, parse_steps

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}

_library = torch.library.Library("metasched", "FRAGMENT")
_library.define(
    "fused(Tensor a, Tensor[] weights, bool linear, str epilogue, Tensor[] operands, str? db, str? search,"
    " str? gate=None, Tensor? up=None, Tensor? norm=None, float epsilon=0.0, bool constant=False) -> Tensor",
    # Without the tag Inductor may pad or transpose an operand, which would make it another workload.
    tags=tuple(getattr(torch.Tag, name) for name in ["needs_exact_strides"] if hasattr(torch.Tag, name)),
)
fused = torch.ops.metasched.fused.default
_steps = functools.cache(parse_steps)


def apply_step(step: Step, c: Any, operand: Any = None) -> Any:
    """One step of an epilogue, by PyTorch."""
    name = step.op.name
    if name == "scale":
        alpha, beta = step.arguments
        return c * alpha + beta if beta else c * alpha
    if name == "bias":
        return c + operand
    if operand is not None:
        return getattr(torch, name)(c, operand.reshape(c.shape))
    return ACTIVATIONS[name](c)


def by_pytorch(a: Any, weight: Any, linear: bool, bias: Any = None) -> Any:
    if linear:
        return functional.linear(a, weight, bias)
    if weight.ndim == 2 and bias is not None:
        return functional.linear(a, weight.t(), bias)
    return torch.matmul(a, weight) if bias is None else torch.matmul(a, weight) + bias


def multiply(
    a: Any,
    weights: Sequence[Any],
    linear: bool,
    epilogue: str,
    operands: Sequence[Any],
    db: str | None,
    search: str | None = None,
    *fields: Any,
) -> Any:
    """`run_kernel`, or failing that the unfused calls, each by its kernel or by PyTorch.

    `fields` are those of a `Fusion`.
    """
    fusion = Fusion(*fields) if fields else None
    c = run_kernel(a, weights, linear, epilogue, operands, db, search, fusion)
    if c is not None:
        return c
    if fusion and fusion.norm is not None:
        a = functional.rms_norm(a, a.shape[-1:], fusion.norm, fusion.epsilon)
        return multiply(a, weights, linear, epilogue, operands, db, None, fusion.gate, fusion.up)
    if fusion and fusion.gate:
        up = multiply(a, [fusion.up], linear, "", (), db)
        epilogue = "+".join(filter(None, (fusion.gate, "mul", epilogue)))
        return multiply(a, weights, linear, epilogue, [up, *operands], db)
    if len(weights) > 1:
        each_alone = [
            multiply(a, [weight], linear, epilogue, operands[place : place + 1], db)
            for place, weight in enumerate(weights)
        ]
        return torch.cat(each_alone, -1)
    steps, rest = _steps(epilogue), list(operands)
    bias = [rest.pop(0)] if steps and steps[0].op.name == "bias" else []
    if steps := steps[len(bias) :]:
        c = multiply(a, weights, linear, "bias" * len(bias), bias, db)
    else:
        c = by_pytorch(a, weights[0], linear, *bias)
    for step in steps:
        c = apply_step(step, c, rest.pop(0) if step.operand else None)
    return c.contiguous()


def _fake(a: Any, weights: Sequence[Any], linear: bool, *_: Any) -> Any:
    return a.new_empty(*a.shape[:-1], sum(each.shape[0 if linear else -1] for each in weights))


def _on_device(a: Any, *arguments: Any) -> Any:
    if not torch.is_autocast_enabled(kind := a.device.type):
        return multiply(a, *arguments)
    with torch.autocast(kind, enabled=False):  # the graph holds its casts already
        return multiply(a, *arguments)


_library.impl("fused", hidden_from_dynamo(_on_device), "CompositeExplicitAutograd")
torch.library.register_fake(fused, _fake, lib=_library)
