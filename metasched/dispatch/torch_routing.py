"""Chooses the way of a call on tensors: straight to a kernel, through the operator, or to PyTorch.

A kernel works on raw addresses, which nothing in PyTorch can follow. So it is called directly only for
plain tensors that nothing is watching. The operator serves those who can follow it: autograd, fx and
the compilers. Subclasses, modes and transforms know only PyTorch's own operators, and get those.
"""

import os
from contextlib import nullcontext
from typing import Any

import torch

from metasched.dispatch.fallback import deliver, torch_product
from metasched.dispatch.operands import as_array, is_tensor
from metasched.dispatch.torch_op import autocast, dense, needs_gradient, operator
from metasched.dispatch.torch_product import (
    is_direct,
    is_layer,
    plain,
    plain_product,
    product_into,
    pytorch_into,
)
from metasched.errors import InputError
from metasched.runtime import torch_state
from metasched.runtime.arrays import OperandError
from metasched.sources.opening import Db

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def routed_matmul(a: Any, b: Any, bias: Any, out: Any, accumulate: bool, db: Db, autotune: bool) -> Any:
    """For a call that cannot go straight to a kernel."""
    a, b, bias, out = operands = [as_array(each) for each in (a, b, bias, out)]
    if any(isinstance(each, torch.fx.Proxy) for each in operands):
        return deliver(_through_operator(a, b, bias, db, autotune), out, accumulate)
    if b is None or not all(each is None or is_tensor(each) for each in operands):
        raise OperandError("some operands are torch tensors and some are not; move one of them")
    if out is None:
        c = _watched_product(a, b, bias, db, autotune, False)
        return torch_product(a, b, bias) if c is None else c
    _refuse_gradients(a, b, bias, out)
    if _left_to_pytorch(*operands):
        return pytorch_into(a, b, bias, out, accumulate)
    with _labelled():
        return product_into(a, b, bias, out, accumulate, db, autotune)


def compiled_matmul(a: Any, b: Any, bias: Any, out: Any, accumulate: bool, db: Db, autotune: bool) -> Any:
    """Dynamo traces this, so it asks only what Dynamo can answer. The operator sees to the rest."""
    if out is not None:
        _refuse_gradients(a, b, bias, out)
        return pytorch_into(a, b, bias, out, accumulate)
    return (
        _through_operator(a, b, bias, db, autotune) if _compilable(a, b, bias) else torch_product(a, b, bias)
    )


def linear(x: Any, weight: Any, bias: Any, db: str | None) -> Any:
    """`torch.nn.functional.linear`, which gets the very arguments whenever no kernel of ours can serve."""
    c = None
    if _is_dynamo_compiling():
        if _compilable(x, weight, bias) and is_layer(weight, bias):
            c = operator(x, weight.t(), db, False, bias)
    elif is_direct(x, weight, bias):
        return plain_product(x, weight, bias, db, False, True)
    elif not torch_state.jit_tracing() and dense(x, weight, bias) and is_layer(weight, bias):
        c = _watched_product(x, weight, bias, db, False, True)
    return torch.nn.functional.linear(x, weight, bias) if c is None else c


def _watched_product(a: Any, b: Any, bias: Any, db: Db, autotune: bool, linear: bool) -> Any:
    """None if the call is for PyTorch. With `linear`, b is the weight of a layer."""
    exporting = torch.compiler.is_compiling() and torch_state.traced() and dense(a, b, bias)
    if not exporting:
        if _left_to_pytorch(a, b, bias):
            return None
        if torch.is_autocast_enabled(a.device.type):
            a, b, bias = autocast(a.device.type, a, b, bias)
        if not needs_gradient(a, b, bias):
            with _labelled():
                return plain_product(a, b, bias, db, autotune, linear)
    return _through_operator(a, b.t() if linear else b, bias, db, autotune)


def _labelled() -> Any:
    """The profiler then shows the kernel that runs without it, under the operator's name."""
    return torch.profiler.record_function("metasched::matmul") if torch_state.profiling() else nullcontext()


def _left_to_pytorch(*tensors: Any) -> bool:
    return bool(
        torch_state.transformed()
        or torch_state.jit_tracing()
        or torch_state.intercepted()
        or not plain(*tensors)
    )


def _compilable(a: Any, b: Any, bias: Any) -> bool:
    return dense(a, b, bias) and not torch_state.transformed()


def _refuse_gradients(a: Any, b: Any, bias: Any, out: Any) -> None:
    if needs_gradient(a, b, bias) or (torch.is_grad_enabled() and out.requires_grad):
        raise OperandError("out= does not work with gradients; assign the result instead")


def _through_operator(a: Any, b: Any, bias: Any, db: Db, autotune: bool) -> Any:
    if not (db is None or isinstance(db, str | os.PathLike)):
        raise InputError("with gradients or torch.compile, db is a path or URL, and not a Database")
    return operator(a, b, None if db is None else str(db), autotune, bias)
