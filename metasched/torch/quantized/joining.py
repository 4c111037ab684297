"""`torch.ops.metasched.packed_group`: quantised layers that read one input, in one launch.

Packed weights can be joined along N, so those that lie in a row are one wider weight.
"""

from collections.abc import Sequence
from typing import Any

import torch

from metasched.runtime.torch_state import hidden_from_dynamo
from metasched.torch.fused_op import ACTIVATIONS
from metasched.torch.launching import in_a_row, tensor_at
from metasched.torch.quantized.layer import QuantizedLinear
from metasched.torch.quantized.operator import multiply_packed
from metasched.torch.survey import lay_in_a_row
from metasched.workload.formats import TILE_ROWS

_library = torch.library.Library("metasched", "FRAGMENT")
_library.define(
    "packed_group(Tensor x, Tensor[] data, Tensor[] biases, str format, int[] widths, str? gate, str? db)"
    " -> Tensor"
)
packed_group = torch.ops.metasched.packed_group.default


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
    biases: list[Any],
    format: str,
    widths: list[int],
    gate: str | None,
    db: str | None,
) -> Any:
    """The layers' results side by side. With `gate`, the activation of the first times the second."""
    gated = (
        multiply_packed(x, data[0], None, format, widths[0], db, (gate, data[1]))
        if gate and not biases
        else None
    )
    if gated is not None:
        return gated
    whole, bias = _as_one(data), _as_one(biases) if biases else None
    no_padding = all(len(each) * TILE_ROWS == n for each, n in zip(data, widths[:-1], strict=False))
    if whole is not None and no_padding and (bias is None) == (not biases):
        joined = multiply_packed(x, whole, bias, format, sum(widths), db)
    else:
        layers = zip(data, biases or [None] * len(data), widths, strict=True)
        joined = torch.cat([multiply_packed(x, each, own, format, n, db) for each, own, n in layers], -1)
    return ACTIVATIONS[gate](joined[..., : widths[0]]) * joined[..., widths[0] :] if gate else joined


def _fake(x: Any, data: Any, biases: Any, format: str, widths: list[int], gate: str | None, db: Any) -> Any:
    return x.new_empty(*x.shape[:-1], widths[0] if gate else sum(widths))


_library.impl("packed_group", hidden_from_dynamo(_on_device), "CompositeExplicitAutograd")
torch.library.register_fake(packed_group, _fake, lib=_library)
