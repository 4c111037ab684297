"""The product of plain tensors, once PyTorch has seen all that it needs to."""

from typing import Any

import torch

from metasched.dispatch.fallback import deliver, torch_product, widened_by_torch
from metasched.dispatch.product import Key, checked_product, known_route
from metasched.runtime.torch_state import disguised, fp32_precision, readable, watched
from metasched.sources.opening import Db

PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter, type(None)))
_FLOAT32 = torch.float32
LAYER_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_is_grad_enabled = torch.is_grad_enabled


def plain(*tensors: Any) -> bool:
    return all(each is None or (type(each) in PLAIN_TYPES and readable(each)) for each in tensors)


def is_direct(a: Any, b: Any, bias: Any) -> bool:
    """Whether nothing in PyTorch needs to see a product of these."""
    return (
        type(a) in PLAIN_TYPES
        and type(b) in PLAIN_TYPES
        and b is not None
        and type(bias) in PLAIN_TYPES
        and not watched()
        and not (
            _is_grad_enabled()
            and (a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad))
        )
    )


def is_layer(weight: Any, bias: Any) -> bool:
    """Whether a layer means what our product does. It widens no int8, and may broadcast its bias."""
    if weight.dtype not in LAYER_DTYPES or weight.ndim != 2:
        return False
    return bias is None or bool(bias.shape == weight.shape[:1])


def allowed_precision(dtype: Any, on_gpu: bool) -> str | None:
    """What PyTorch's settings let inputs of this dtype be rounded to, if anything."""
    setting = fp32_precision("cuda" if on_gpu else "mkldnn", "matmul")
    return setting if dtype is _FLOAT32 and setting not in ("none", "ieee") else None


def plain_product(a: Any, b: Any, bias: Any, db: Db, autotune: bool, linear: bool) -> Any:
    """For operands of `PLAIN_TYPES`. With `linear`, b is the weight of a layer, so it is transposed."""
    key: Key | None
    try:
        dtype = a.dtype
        setting = fp32_precision("cuda" if a.is_cuda else "mkldnn", "matmul") if dtype is _FLOAT32 else None
        of_bias = None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.device)
        key = (
            a.shape, a.stride(), dtype, a.device, b.shape, b.stride(), b.dtype, b.device,
            of_bias, setting, db, autotune, linear,
        )  # fmt: skip
        # The library reads any tensor, but a kernel must not be given one that only looks plain.
        if (route := known_route(key)) and not (
            route.is_kernel and (disguised(a) or disguised(b) or (bias is not None and disguised(bias)))
        ):
            c = route.run(a, b, bias)
            if c is not None:
                route.tally.calls += 1
                return c
    except RuntimeError:  # a sparse or nested tensor has no strides or no address
        key = None
    if not plain(a, b, bias) or (linear and not is_layer(b, bias)):
        return torch.nn.functional.linear(a, b, bias) if linear else torch_product(a, b, bias)
    if linear:
        return _checked(a, b.t(), bias, None, False, db, autotune, key, torch.nn.functional.linear)
    return _checked(a, b, bias, None, False, db, autotune, key)


def product_into(a: Any, b: Any, bias: Any, out: Any, accumulate: bool, db: Db, autotune: bool) -> Any:
    """For plain tensors."""
    if not torch.is_autocast_enabled(a.device.type):
        return _checked(a, b, bias, out, accumulate, db, autotune, None)
    with torch.autocast(a.device.type, enabled=False):  # PyTorch casts nothing in a call with out=
        return _checked(a, b, bias, out, accumulate, db, autotune, None)


def pytorch_into(a: Any, b: Any, bias: Any, out: Any, accumulate: bool) -> Any:
    """For any tensors."""
    if bias is None and not accumulate and a.dtype not in widened_by_torch():
        return torch.matmul(a, b, out=out)
    with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):
        return deliver(torch_product(a, b, bias), out, accumulate)


def _checked(
    a: Any,
    b: Any,
    bias: Any,
    out: Any,
    accumulate: bool,
    db: Db,
    autotune: bool,
    key: Key | None,
    library: Any = None,
) -> Any:
    precision = allowed_precision(a.dtype, a.is_cuda)
    if not (a.is_cuda and torch.cuda.is_current_stream_capturing()):
        return checked_product(a, b, bias, out, accumulate, db, autotune, key, precision, library)
    from metasched.runtime.capture import loading_during_capture

    # No search starts in a capture. Nothing is remembered either, so that a later call can start it.
    with loading_during_capture():
        return checked_product(a, b, bias, out, accumulate, db, False, None, precision)
