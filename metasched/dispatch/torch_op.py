"""`torch.ops.metasched.matmul`, registered on import: `metasched.matmul` for autograd and `torch.compile`."""

from typing import Any

import torch

from metasched.database.store import Database, Location
from metasched.dispatch.product import dispatch
from metasched.errors import InputError
from metasched.workload import dtype_of


def _forward(a: Any, b: Any, db: str | None = None, autotune: bool = False, bias: Any = None) -> Any:
    with torch.no_grad():
        return dispatch(a, b, bias, None, False, db, autotune).contiguous()


def _fake(a: Any, b: Any, db: str | None = None, autotune: bool = False, bias: Any = None) -> Any:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = getattr(torch, dtype_of(a.dtype).default_out_name)
    return a.new_empty((*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())), dtype=out)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[2:4]


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    a, b = ctx.saved_tensors
    right, gradient = (b[:, None], gradient[..., None]) if b.ndim == 1 else (b, gradient)
    left, gradient = (a[None], gradient[..., None, :]) if a.ndim == 1 else (a, gradient)
    for_a = for_b = None
    if ctx.needs_input_grad[0]:
        for_a = operator(gradient, right.mT, *ctx.settings).sum_to_size(left.shape).reshape(a.shape)
    if ctx.needs_input_grad[1]:
        if right.ndim == 2:  # the sum over the batch is then part of the product's own sum
            left, gradient = left.flatten(0, -2), gradient.flatten(0, -2)
        for_b = operator(left.mT, gradient, *ctx.settings).sum_to_size(right.shape).reshape(b.shape)
    # PyTorch leaves out trailing arguments that have their defaults.
    for_bias = gradient.sum_to_size(gradient.shape[-1]) if any(ctx.needs_input_grad[4:]) else None
    return (for_a, for_b, None, None, for_bias)[: len(ctx.needs_input_grad)]


operator = torch.library.custom_op(
    "metasched::matmul",
    _forward,
    mutates_args=(),
    schema="(Tensor a, Tensor b, str? db=None, bool autotune=False, Tensor? bias=None) -> Tensor",
)
operator.register_fake(_fake)
operator.register_autograd(_backward, setup_context=_remember)


def through_operator(
    a: Any, b: Any, bias: Any, out: Any, accumulate: bool, db: Database | Location, autotune: bool
) -> Any:
    if isinstance(db, Database):
        raise InputError("with gradients or torch.compile, db is a path or URL, and not a Database")
    if out is not None or accumulate:
        raise InputError("out= works with neither gradients nor torch.compile; assign the result instead")
    return operator(a, b, None if db is None else str(db), autotune, bias)
