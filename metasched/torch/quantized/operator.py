"""`torch.ops.metasched.packed_linear`: a layer's product with packed weights, by a tuned or a default kernel.

It chooses at each call, so a compiled graph serves every M. Its `format` is that of the weights, followed
by `+row` or `+block` where the activations are rounded to fp8.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from metasched.dispatch.counting import Tally, tally_for
from metasched.dispatch.recording import note_call, recordings
from metasched.dispatch.selection import choose, quiet, remember
from metasched.dispatch.shortcut import Launch, launcher
from metasched.dispatch.torch_product import is_direct
from metasched.errors import InputError
from metasched.quantization import PackedWeight
from metasched.runtime.capture import loading_during_capture
from metasched.runtime.kernel import Kernel
from metasched.runtime.source import change_listeners
from metasched.runtime.torch_state import disguised, hidden_from_dynamo
from metasched.torch.launching import built_default
from metasched.workload import Matmul

# The ranges of M that have a default kernel. Longer inputs go in slices, since a check's cost grows with M.
# On a GPU the ranges are short, because a tile's width fixes the time for all of one.
_DEFAULT_ROWS = {
    "cpu": ((1, 8), (9, 32), (33, 256)),
    "cuda": ((1, 8), (9, 16), (17, 32), (33, 64), (65, 128), (129, 256), (257, 1024)),
}

_library = torch.library.Library("metasched", "FRAGMENT")
_library.define("packed_linear(Tensor x, Tensor data, Tensor? bias, str format, int n, str? db) -> Tensor")
_library.define("dequantize(Tensor data, str format, int n, int k, ScalarType dtype) -> Tensor")
packed_linear = torch.ops.metasched.packed_linear.default


def layer_workload(rows: int, n: int, k: int, dtype: Any, format: str, bias: bool) -> Matmul:
    """float32 inputs are rounded to bfloat16, and their results stay float32."""
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise InputError(f"a quantised layer takes float16, bfloat16 or float32 inputs, not {dtype}")
    narrow = torch.bfloat16 if dtype is torch.float32 else dtype
    weights, _, scaling = format.partition("+")
    return Matmul(rows, n, k, 1, narrow, dtype, "nt", "bias" * bias, weights=weights, scaling=scaling)


class Fused(NamedTuple):
    """A call's values for these fields of its workload."""

    epilogue: str = ""
    gate: str | None = None
    norm: float | None = None
    constant: bool = False


PLAIN, WITH_BIAS = Fused(), Fused("bias")


@dataclass(frozen=True, slots=True)
class _Route:
    workload: Matmul
    tally: Tally | None = None  # None for an untuned fusion
    kernel: Kernel | None = None  # None for an untuned input that goes in slices
    launch: Launch | None = None


_routes: dict[tuple[Any, ...], _Route] = {}
change_listeners.append(_routes.clear)


def _default_kernel(workload: Matmul, device: Any) -> Kernel | None:
    least, most = next((rows for rows in _DEFAULT_ROWS[device.type] if workload.m <= rows[1]), (0, 0))
    if not most:
        return None
    return built_default(workload, replace(workload, min_m=least, m=most), device)


def _find_route(x: Any, tensors: Sequence[Any], format: str, n: int, db: str | None, fused: Fused) -> _Route:
    """A kernel trusts its addresses, so everything about the operands is checked here."""
    *rows, k = x.shape
    workload = replace(layer_workload(math.prod(rows), n, k, x.dtype, format, False), **fused._asdict())
    device, operands = (
        str(x.device),
        [each for name, each in workload.operands.items() if name not in ("a", "c")],
    )
    for operand, tensor in zip(operands, tensors, strict=True):
        if operand.packed:
            PackedWeight(str(workload.weights), (n, workload.k), tensor)
        elif (
            tensor.shape[-1:] != operand.shape[-1:]
            or tensor.numel() != operand.span
            or not tensor.is_floating_point()
        ):
            raise InputError(
                f"the {operand.name} is {tensor.dtype} {list(tensor.shape)}, "
                f"not floats of shape {list(operand.shape)}"
            )
        if tensor.device != x.device:
            raise InputError(f"the input is on {x.device}, and the layer on {tensor.device}")
    capturing, is_layer = x.is_cuda and torch.cuda.is_current_stream_capturing(), fused in (PLAIN, WITH_BIAS)
    with loading_during_capture() if capturing else nullcontext(), nullcontext() if is_layer else quiet():
        choice = choose(workload, device, db, False)
        if not (is_layer or choice.kernel):
            return _Route(workload)
        kernel = choice.kernel or _default_kernel(workload, x.device)
    launch = kernel and launcher(kernel, workload, (*rows, n), x.dtype, x.device)
    return _Route(workload, tally_for(workload, device, choice), kernel, launch)


def multiply_packed(
    x: Any, tensors: Sequence[Any], format: str, n: int, db: str | None, fused: Fused, counted: bool = True
) -> Any:
    """`tensors` are the workload's inputs after `x`. None if no tuned kernel has the fusion."""
    dtype = x.dtype
    key: tuple[Any, ...] = x.shape, dtype, x.device, format, n, db, fused
    for each in tensors:
        key += each.shape, each.dtype, each.device
    route = _routes.get(key) or remember(_routes, key, _find_route(x, tensors, format, n, db, fused))
    if route.tally is None:
        return None
    if counted:
        route.tally.calls += 1
        if recordings:
            note_call(route.workload)
    if route.kernel is None or route.launch is None:
        slices = x.flatten(0, -2).split(_DEFAULT_ROWS[x.device.type][-1][1])
        results = [multiply_packed(rows, tensors, format, n, db, fused, False) for rows in slices]
        return torch.cat(results).view(*x.shape[:-1], n)
    a = (x.bfloat16() if dtype is torch.float32 else x).contiguous()
    rest = [(each if each.dtype in (dtype, torch.int32) else each.to(dtype)).contiguous() for each in tensors]
    if (c := route.launch(a.data_ptr(), *[each.data_ptr() for each in rest])) is not None:
        return c
    # The slower call copies what is misaligned.
    others = list(route.workload.operands.values())[3:]
    named = {operand.name: each.view(operand.shape) for operand, each in zip(others, rest[1:], strict=True)}
    return route.kernel(a.view(-1, a.shape[-1]), rest[0], **named).view(*x.shape[:-1], n)


def run_layer(x: Any, data: Any, bias: Any, format: str, n: int, db: str | None) -> Any:
    if not x.numel():
        return x.new_empty(*x.shape[:-1], n)
    tensors, fused = ((data,), PLAIN) if bias is None else ((data, bias), WITH_BIAS)
    return multiply_packed(x, tensors, format, n, db, fused)


def eagerly(x: Any, data: Any, bias: Any, format: str, n: int, db: str | None) -> Any:
    """Going through PyTorch's dispatcher would take longer than a decoding step's kernel."""
    direct = is_direct(x, data, bias) and x.layout is torch.strided and not x.is_meta
    if direct and not (disguised(x) or (bias is not None and disguised(bias))):
        return run_layer(x, data, bias, format, n, db)
    return packed_linear(x, data, bias, format, n, db)


def _dequantize(data: Any, format: str, n: int, k: int, dtype: Any) -> Any:
    return PackedWeight(format, (n, k), data).dequantize(dtype)


def _remember_weight(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.weight = inputs[3].partition("+")[0], inputs[4], inputs[0].shape[-1]


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    """The weights are constants. Passing through them unpacks them on the host, which is slow."""
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = gradient @ torch.ops.metasched.dequantize(*ctx.saved_tensors, *ctx.weight, gradient.dtype)
    if ctx.needs_input_grad[2]:
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
    return of_x, None, of_bias, None, None, None


_OPERATORS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "packed_linear": (run_layer, lambda x, data, bias, format, n, db: x.new_empty(*x.shape[:-1], n)),
    "dequantize": (_dequantize, lambda data, format, n, k, dtype: data.new_empty(n, k, dtype=dtype)),
}
for _name, (_real, _fake) in _OPERATORS.items():
    _library.impl(_name, hidden_from_dynamo(_real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"metasched::{_name}", _fake, lib=_library)
torch.library.register_autograd(packed_linear, _backward, setup_context=_remember_weight, lib=_library)
