"""`torch.ops.metasched.packed_fused`: quantised layers and their fusions, as compiled graphs call them.

Packed weights can be joined along N, so those that lie in a row are one wider weight.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from metasched.runtime.torch_state import hidden_from_dynamo
from metasched.torch.fused_op import ACTIVATIONS, apply_step
from metasched.torch.launching import in_a_row, tensor_at
from metasched.torch.quantized.layer import QuantizedLinear
from metasched.torch.quantized.operator import Fused, multiply_packed, run_layer
from metasched.torch.survey import lay_in_a_row
from metasched.workload.epilogue import parse_steps
from metasched.workload.formats import TILE_ROWS

_library = torch.library.Library("metasched", "FRAGMENT")
_library.define(
    "packed_fused(Tensor x, Tensor[] data, int[] widths, str format, str? db, str epilogue,"
    " Tensor[] operands, str? gate, Tensor? up, Tensor? norm, float epsilon, bool constant) -> Tensor"
)
packed_fused = torch.ops.metasched.packed_fused.default


def lay_out_siblings(model: Any) -> None:
    """Puts in a row the quantised layers of each module that could share an input."""
    for module in model.modules():
        rows: dict[tuple[Any, ...], list[Any]] = {}
        for layer in module.children():
            if isinstance(layer, QuantizedLinear) and layer.order is None:
                alike = layer.format, layer.in_features, layer.packed_v1.device, layer.bias is None
                rows.setdefault(alike, []).append(layer)
        for layers in (each for each in rows.values() if len(each) > 1):
            biases = [each.bias for each in layers if each.bias is not None]
            for tensors in ([each.packed_v1 for each in layers], biases):
                if len({each.dtype for each in tensors}) == 1 and not in_a_row(tensors):
                    lay_in_a_row(tensors)


def _as_one(tensors: Sequence[Any]) -> Any:
    """None unless they lie in a row."""
    first = tensors[0]
    kinds = {(each.shape[1:], each.dtype, each.device, each.is_contiguous()) for each in tensors}
    if len(kinds) > 1 or not first.is_contiguous() or not in_a_row(tensors):
        return None
    return tensor_at(first.data_ptr(), (sum(map(len, tensors)), *first.shape[1:]), first.dtype, first.device)


def _on_device(
    x: Any,
    data: list[Any],
    widths: list[int],
    format: str,
    db: str | None,
    epilogue: str,
    operands: list[Any],
    gate: str | None,
    up: Any,
    norm: Any,
    epsilon: float,
    constant: bool,
) -> Any:
    """Several weights give their results side by side, and their operands are a bias for each."""
    if len(data) > 1:
        joined = [_as_one(each) for each in (data, operands) if each]
        padded = any(len(each) * TILE_ROWS != n for each, n in zip(data, widths[:-1], strict=False))
        if not padded and all(each is not None for each in joined):
            data, operands, widths = joined[:1], joined[1:], [sum(widths)]
    if len(data) == 1 and len(x):
        tensors = [*data, *(each for each in (up, norm) if each is not None), *operands]
        for promised in dict.fromkeys((constant, False)):
            fused = Fused(epilogue, gate, epsilon or None, promised)
            if (c := multiply_packed(x, tensors, format, widths[0], db, fused)) is not None:
                return c
    # No tuned kernel has the fusion, as at another M than the graph was compiled for.
    x = x if norm is None else functional.rms_norm(x, x.shape[-1:], norm, epsilon)
    has_bias = epilogue.partition("+")[0] == "bias" and not gate
    biases, rest = (
        (operands[: len(data)], operands[len(data) :]) if has_bias else ([None] * len(data), operands)
    )
    layers = zip(data, biases, widths, strict=True)
    c, others = (
        torch.cat([run_layer(x, each, bias, format, n, db) for each, bias, n in layers], -1),
        iter(rest),
    )
    if gate:
        c = ACTIVATIONS[gate](c) * run_layer(x, up, None, format, widths[0], db)
    for step in parse_steps(epilogue)[has_bias:]:
        c = apply_step(step, c, next(others) if step.operand else None)
    return c


_library.impl("packed_fused", hidden_from_dynamo(_on_device), "CompositeExplicitAutograd")
torch.library.register_fake(
    packed_fused, lambda x, data, widths, *_: x.new_empty(x.shape[0], sum(widths)), lib=_library
)
