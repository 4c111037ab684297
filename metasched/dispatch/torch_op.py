"""`torch.ops.metasched.matmul`, registered on import: the product as autograd and the compilers see it.

`torch.library.custom_op` is not used, because its operators drop forward-mode tangents without a word.
"""

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from metasched.dispatch.fallback import torch_product
from metasched.dispatch.operands import result_dtype
from metasched.dispatch.torch_product import PLAIN_TYPES, plain_product
from metasched.runtime.torch_state import STAND_INS, below_autograd, hidden_from_dynamo, transformed

_library = torch.library.Library("metasched", "FRAGMENT")
_library.define(
    "matmul(Tensor a, Tensor b, str? db=None, bool autotune=False, Tensor? bias=None) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
operator = torch.ops.metasched.matmul.default


def dense(*tensors: Any) -> bool:
    """Whether these are ordinary tensors on a device of ours, or a compiler's stand-ins for such."""
    for each in tensors:
        if each is not None and (
            type(each) not in (torch.Tensor, torch.nn.Parameter, *STAND_INS)
            or each.layout != torch.strided
            or each.is_nested
            or each.device.type not in ("cpu", "cuda")
        ):
            return False
    return True


def needs_gradient(a: Any, b: Any, bias: Any) -> bool:
    return bool(
        torch.is_grad_enabled()
        and (a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad))
    )


def autocast(device: str, *tensors: Any) -> list[Any]:
    """The casts that autocast makes for `torch.matmul`."""
    dtype = torch.get_autocast_dtype(device)
    return [
        each.to(dtype)
        if each is not None
        and each.is_floating_point()
        and each.dtype != torch.float64
        and each.device.type == device
        else each
        for each in tensors
    ]


def scriptable_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    db: str | None = None,
    autotune: bool = False,
) -> torch.Tensor:
    """What TorchScript compiles in place of `metasched.matmul`."""
    return torch.ops.metasched.matmul(a, b, db, autotune, bias)


def _by_pytorch(a: Any, b: Any, db: str | None = None, autotune: bool = False, bias: Any = None) -> Any:
    return torch_product(a, b, bias)


def _on_device(a: Any, b: Any, db: str | None = None, autotune: bool = False, bias: Any = None) -> Any:
    if {type(a), type(b), type(bias)} <= PLAIN_TYPES:
        c = plain_product(a, b, bias, db, autotune, False)
    else:
        c = torch_product(a, b, bias)
    # Compilers rely on the fake's strides, and autograd forbids changing a returned view in place.
    return c.contiguous().detach() if c.layout == torch.strided else c


def _fake(a: Any, b: Any, db: str | None = None, autotune: bool = False, bias: Any = None) -> Any:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    return a.new_empty(shape, dtype=getattr(torch, result_dtype(a)))


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, db: str | None, autotune: bool, bias: Any) -> Any:
        # As in PyTorch, an operand that no gradient needs is not kept, and may be overwritten.
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)
        ctx.shapes, ctx.settings = (a.shape, b.shape), (db, autotune)
        with below_autograd():
            return operator(a, b, db, autotune, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        (a, b), (a_shape, b_shape) = ctx.saved_tensors, ctx.shapes
        # A vector is a matrix of one column on the right, and of one row on the left.
        right, gradient = (
            ((*b_shape, 1), gradient.unsqueeze(-1)) if len(b_shape) == 1 else (b_shape, gradient)
        )
        left, gradient = ((1, *a_shape), gradient.unsqueeze(-2)) if len(a_shape) == 1 else (a_shape, gradient)
        for_a = for_b = for_bias = None
        if ctx.needs_input_grad[4]:
            for_bias = gradient.sum_to_size(gradient.shape[-1])
        if b is not None:
            b = b.reshape(right) if len(b_shape) == 1 else b
            for_a = operator(gradient, b.mT.to(gradient.dtype), *ctx.settings)
            for_a = for_a.sum_to_size(left).reshape(a_shape)
        if a is not None:
            a = a.reshape(left) if len(a_shape) == 1 else a
            if len(right) == 2:  # the sum over the batch is then part of the product's own sum
                rows = math.prod(left[:-1])
                a, gradient = a.reshape(rows, left[-1]), gradient.reshape(rows, right[-1])
            for_b = operator(a.mT.to(gradient.dtype), gradient, *ctx.settings)
            for_b = for_b.sum_to_size(right).reshape(b_shape)
        return for_a, for_b, None, None, for_bias


def _with_autograd(a: Any, b: Any, db: str | None = None, autotune: bool = False, bias: Any = None) -> Any:
    if transformed() or a.is_complex() or not dense(a, b, bias):
        return torch_product(a, b, bias)
    if needs_gradient(a, b, bias):
        return _Differentiable.apply(a, b, db, autotune, bias)
    with below_autograd():
        return operator(a, b, db, autotune, bias)


def _with_autocast(a: Any, b: Any, db: str | None = None, autotune: bool = False, bias: Any = None) -> Any:
    device = "cuda" if a.is_cuda or b.is_cuda else "cpu"
    a, b, bias = autocast(device, a, b, bias)
    with torch.autocast(device, enabled=False):
        return operator(a, b, db, autotune, bias)


def _flops(a_shape: Any, *_: Any, out_shape: Any, **__: Any) -> Any:
    return 2 * math.prod(out_shape) * a_shape[-1]


for _key, _implementation in {
    "CompositeExplicitAutograd": _on_device,
    "Autograd": _with_autograd,
    "AutocastCPU": _with_autocast,
    "AutocastCUDA": _with_autocast,
    "FuncTorchBatchedDecomposition": _by_pytorch,  # torch.vmap
    "Batched": _by_pytorch,  # autograd's batched gradients
}.items():
    _library.impl("matmul", hidden_from_dynamo(_implementation), _key)
torch.library.register_fake(operator, _fake, lib=_library)
register_flop_formula(torch.ops.metasched.matmul)(_flops)
