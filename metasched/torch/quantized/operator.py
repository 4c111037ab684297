"""`torch.ops.metasched.packed_linear`: a layer's product with packed weights, by a tuned or a default kernel.

It chooses at each call, so a compiled graph serves every M. Its `format` is that of the weights, followed
by `+row` or `+block` where the activations are rounded to fp8.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from metasched.dispatch.counting import Tally, tally_for
from metasched.dispatch.recording import note_call, recordings
from metasched.dispatch.selection import choose, remember
from metasched.dispatch.shortcut import Launch, launcher
from metasched.errors import InputError, NotTunedError
from metasched.hardware import resolve_target
from metasched.quantization import PackedWeight
from metasched.runtime.capture import loading_during_capture
from metasched.runtime.kernel import Kernel
from metasched.runtime.source import change_listeners
from metasched.runtime.torch_state import hidden_from_dynamo
from metasched.workload import Matmul

# The ranges of M that have a default kernel. Longer inputs go in slices, since a check's cost grows with M.
_DEFAULT_ROWS = ((1, 8), (9, 32), (33, 256))
_SLICE = _DEFAULT_ROWS[-1][1]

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


Gate = tuple[str, Any]  # an activation, and the packed data of `up`


@dataclass(frozen=True, slots=True)
class _Route:
    workload: Matmul
    tally: Tally
    kernel: Kernel | None = None  # None for an untuned gate, and for an untuned input that goes in slices
    launch: Launch | None = None


_routes: dict[tuple[Any, ...], _Route] = {}
change_listeners.append(_routes.clear)


def _default_kernel(workload: Matmul, device: str) -> Kernel:
    least, most = next(rows for rows in _DEFAULT_ROWS if workload.m <= rows[1])
    try:
        from metasched.sources.defaults import default_kernel
    except ModuleNotFoundError as error:
        raise NotTunedError(f"{workload} is not tuned, and building a kernel needs {error.name}") from error
    return default_kernel(replace(workload, min_m=least, m=most), resolve_target(device))


def _find_route(
    x: Any, data: Any, bias: Any, format: str, n: int, db: str | None, gate: Gate | None
) -> _Route:
    """A kernel trusts its addresses, so everything about the operands is checked here."""
    workload, device = layer_workload(len(x), n, x.shape[1], x.dtype, format, bias is not None), str(x.device)
    weights = [data, *(gate or ())[1:]]
    workload = replace(workload, gate=gate and gate[0])
    for each in weights:
        PackedWeight(str(workload.weights), (n, workload.k), each)
    if bias is not None and bias.shape != (n,):
        raise InputError(f"the bias has shape {list(bias.shape)}, and the layer has {n} outputs")
    if elsewhere := [
        each.device for each in (*weights, bias) if each is not None and each.device != x.device
    ]:
        raise InputError(f"the input is on {x.device}, and the layer on {elsewhere[0]}")
    capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    with loading_during_capture() if capturing else nullcontext():
        choice = choose(workload, device, db, False)
        has_default = workload.m <= _SLICE and not gate
        kernel = choice.kernel or (_default_kernel(workload, device) if has_default else None)
    launch = kernel and launcher(kernel, workload, (workload.m, n), x.dtype, x.device)
    return _Route(workload, tally_for(workload, device, choice), kernel, launch)


def _multiply(
    x: Any, data: Any, bias: Any, format: str, n: int, db: str | None, gate: Gate | None, counted: bool = True
) -> Any:
    key: tuple[Any, ...] = x.shape, x.dtype, x.device, data.shape, data.dtype, data.device, format, n, db
    key += () if bias is None else (bias.shape, bias.device)
    key += () if gate is None else (gate[0], gate[1].shape, gate[1].dtype, gate[1].device)
    route = _routes.get(key) or remember(_routes, key, _find_route(x, data, bias, format, n, db, gate))
    if counted:
        route.tally.calls += 1
        if recordings:
            note_call(route.workload)
    if route.kernel is None or route.launch is None:
        slices = () if gate else x.split(_SLICE)
        parts = [_multiply(rows, data, bias, format, n, db, None, False) for rows in slices]
        return torch.cat(parts) if parts else None
    a, b = (x.bfloat16() if x.dtype is torch.float32 else x).contiguous(), data.contiguous()
    rest = {} if gate is None else {"up": gate[1].contiguous()}
    rest |= {} if bias is None else {"bias": bias.to(x.dtype).contiguous()}
    c = route.launch(a.data_ptr(), b.data_ptr(), *(each.data_ptr() for each in rest.values()))
    return route.kernel(a, b, **rest) if c is None else c  # the slower call copies what is misaligned


def multiply_packed(
    x: Any, data: Any, bias: Any, format: str, n: int, db: str | None, gate: Gate | None = None
) -> Any:
    """With a `gate`, None unless a tuned kernel computes it."""
    if not x.numel():
        return x.new_empty(*x.shape[:-1], n)
    c = _multiply(x.reshape(-1, x.shape[-1]), data, bias, format, n, db, gate)
    return None if c is None else c.view(*x.shape[:-1], n)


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
    "packed_linear": (multiply_packed, lambda x, data, bias, format, n, db: x.new_empty(*x.shape[:-1], n)),
    "dequantize": (_dequantize, lambda data, format, n, k, dtype: data.new_empty(n, k, dtype=dtype)),
}
for _name, (_real, _fake) in _OPERATORS.items():
    _library.impl(_name, hidden_from_dynamo(_real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"metasched::{_name}", _fake, lib=_library)
torch.library.register_autograd(packed_linear, _backward, setup_context=_remember_weight, lib=_library)
