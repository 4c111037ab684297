"""The layer that holds a mixture of experts in packed weights."""

import operator
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from metasched.errors import InputError
from metasched.hardware import usable_cpus
from metasched.quantization import PackedWeight, quantize
from metasched.torch.expert_ops import described, experts, layer_for
from metasched.workload import Experts
from metasched.workload.formats import TILE_ROWS

_MOST_THREADS = 16

Piece = Callable[[], PackedWeight]  # reads or rounds some rows of a layer's weights


class QuantizedExperts(torch.nn.Module):  # type: ignore[misc]
    """What `load_quantized` and `optimize` make of transformers' experts. It takes their arguments."""

    description: str
    db: str | None

    def layer(self, top_k: int = 1, dtype: Any = torch.bfloat16) -> Experts:
        """As a workload of one token."""
        return layer_for(self.description, top_k, dtype)

    def weight(self, name: str, expert: int) -> PackedWeight:
        """One expert's `gate_up` or `down`."""
        layer = self.layer()
        _, n, k = next(each for each in layer.products if each.operand == name)
        words = getattr(self, f"{name}_packed_v1").split(n // TILE_ROWS)[expert]
        return PackedWeight(str(layer.weights), (n, k), words)

    def forward(self, hidden_states: Any, *routing: Any, **named: Any) -> Any:
        """Models have their own names for the ids and for their weights."""
        ids, shares = sorted([*routing, *named.values()], key=lambda each: each.is_floating_point())
        biases = [self.gate_up_proj_bias, self.down_proj_bias] if self.has_bias else []
        weights = self.gate_up_packed_v1, self.down_packed_v1
        return experts(hidden_states, *weights, ids.long(), shares.float(), biases, self.description, self.db)

    def extra_repr(self) -> str:
        layer = self.layer()
        names = ("experts", "hidden", "inner", "weights", "scaling")
        return ", ".join(f"{name}={value}" for name in names if (value := getattr(layer, name)))


def packed_layer(layer: Experts, format: str) -> Experts:
    """Raises if the format cannot hold its weights."""
    return replace(layer, dtype="bfloat16", layout="nt", weights=format)


def stacked(layer: Experts, name: str, pieces: Iterable[Piece], device: Any) -> Any:
    """The words of an operand, from its rows in order. Each thread holds one unpacked piece at a time."""
    words, done = torch.empty(layer.operands[name].shape, dtype=torch.int32, device=device), 0
    with ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS)) as threads:
        for piece in threads.map(operator.call, pieces):
            if piece.format != layer.weights:
                raise InputError(
                    f"a layer's experts have several formats, {layer.weights} and {piece.format}"
                )
            words[done : (done := done + len(piece.data))] = torch.as_tensor(piece.data)
    assert done == len(words)
    return words


def make_quantized(module: Any, layer: Experts, gate_up: Any, down: Any, db: str | None) -> None:
    """The module changes class in place, so its biases, its hooks and references to it stay."""
    module._parameters = {name: each for name, each in module._parameters.items() if name.endswith("_bias")}
    module._buffers, module.__class__ = dict(module._buffers), QuantizedExperts
    module.description, module.db = described(layer), db
    # The names hold the packing's version, so a state dict never loads into a layer of another.
    module.register_buffer("gate_up_packed_v1", gate_up)
    module.register_buffer("down_packed_v1", down)


def round_experts(module: Any, layer: Experts, db: str | None) -> None:
    """`layer` is what the module is to become."""
    packed = []
    for name in ("gate_up", "down"):
        stack = getattr(module, f"{name}_proj").detach()
        matrices = stack.mT if module.is_transposed else stack
        pieces = (partial(quantize, each, str(layer.weights)) for each in matrices)
        packed.append(stacked(layer, name, pieces, stack.device))
    make_quantized(module, layer, packed[0], packed[1], db)
