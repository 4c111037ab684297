"""A checkpoint's quantised experts, packed one at a time."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from metasched.errors import InputError
from metasched.quantization import PackedWeight
from metasched.torch.experts import is_experts, layer_with
from metasched.torch.quantized.checkpoint import Files, read_packed, read_tensors
from metasched.torch.quantized.experts import Piece, make_quantized, packed_layer, stacked
from metasched.torch.quantized.naming import Names
from metasched.torch.quantized.readers import Reader
from metasched.workload import Experts
from metasched.workload.formats import TILE_ROWS, format_of

# The names of an expert's gate, up and down.
_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_ONE_EXPERT = re.compile(rf"(.*\bexperts)\.[0-9]+\.({'|'.join(itertools.chain(*_PROJECTIONS))})")
_STACKS = ("gate_up_proj", "down_proj")


@dataclass
class StoredExperts:
    """One layer's. A checkpoint has a module for each projection of each expert, or two stacks."""

    name: str
    holder: str  # its name in the model
    modules: dict[str, Files]

    def biases(self) -> dict[str, Any]:
        files = self.modules.get(self.name, {})
        return read_tensors(self.name, {name: file for name, file in files.items() if name.endswith("_bias")})

    def pack(self, module: Any, plain: Experts, reader: Reader, db: str | None) -> None:
        """`plain` is what the module computed before it was given empty weights."""
        pieces = self._in_stacks if self.name in self.modules else self._in_modules
        gate_up, down = (pieces(plain, place, reader) for place in range(2))
        format, device = gate_up[0]().format, module.down_proj.device
        try:
            layer = packed_layer(plain, format)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error
        words = stacked(layer, "gate_up", gate_up, device), stacked(layer, "down", down, device)
        make_quantized(module, layer, *words, db)

    def _in_stacks(self, layer: Experts, place: int, reader: Reader) -> list[Piece]:
        prefix, (_, n, k) = _STACKS[place], layer.products[place]
        own = {name: file for name, file in self.modules[self.name].items() if name.startswith(prefix)}
        own.pop(f"{prefix}_bias", None)
        if layer.layout == "nn" and prefix in own:
            raise InputError(f"{self.name}.{prefix} is stored transposed, which is not supported")

        def read(expert: int) -> PackedWeight:
            found = read_tensors(self.name, own, expert)
            tensors = {name.replace(prefix, "weight"): each for name, each in found.items()}
            return read_packed(f"{self.name}.{prefix}", tensors, reader, (n, k))[0]

        return [partial(read, expert) for expert in range(layer.experts)]

    def _in_modules(self, layer: Experts, place: int, reader: Reader) -> list[Piece]:
        used = next(iter(self.modules)).rpartition(".")[2]
        names = next(each for each in _PROJECTIONS if used in each)
        shape = (layer.hidden, layer.inner) if place else (layer.inner, layer.hidden)

        def read(module: str) -> PackedWeight:
            if module not in self.modules:
                raise InputError(f"the checkpoint lacks {module}")
            tensors = read_tensors(module, self.modules[module])
            if not reader.marker & tensors.keys():
                raise InputError(f"{module} is not quantised, and other experts of its layer are")
            # Early GPTQ writers gave every layer zeros.
            if ((bias := tensors.pop("bias", None)) is not None and bias.any()) or layer.interleaved:
                raise InputError(
                    f"{module}: separate experts with biases or interleaved rows are not supported"
                )
            weight, order = read_packed(module, tensors, reader, shape)
            if order is not None:
                raise InputError(f"{module}: experts with an activation order are not supported")
            if shape[0] % (rows := max(TILE_ROWS, format_of(weight.format).block_rows)):
                raise InputError(
                    f"{module}: {weight.format} experts need a multiple of {rows} rows, not {shape[0]}"
                )
            return weight

        own = itertools.product(range(layer.experts), names[2:] if place else names[:2])
        return [partial(read, f"{self.name}.{expert}.{name}") for expert, name in own]

    def hollow(self, model: Any, state: dict[str, Any]) -> Experts:
        """Gives the model's module empty weights, and `state` their like. Returns what it computes."""
        name, module = self.holder, model.get_submodule(self.holder)
        if not is_experts(module):
            raise InputError(
                f"{self.name} is quantised, but its class {type(module).__name__} is not supported"
            )
        if isinstance(layer := layer_with(module, 1, torch.bfloat16), str):
            raise InputError(f"{self.name} is quantised, but {layer}")
        for each in _STACKS:
            setattr(module, each, torch.nn.Parameter(getattr(module, each).new_empty(0, 0, 0)))
            state[f"{name}.{each}"] = torch.empty(0, 0, 0, device="cpu")  # the model is built on meta
        state |= {f"{name}.{key}": bias for key, bias in self.biases().items()}
        return layer


def take_experts(modules: dict[str, Any], reader: Reader, names: Names) -> list[StoredExperts]:
    """Takes the quantised layers of experts out of a checkpoint's modules."""
    layers: dict[str, dict[str, Files]] = defaultdict(dict)
    for module, files in modules.items():
        if match := _ONE_EXPERT.fullmatch(module):
            layers[match[1]][module] = files
        elif any(name.startswith(_STACKS) for name in files):
            layers[module][module] = files
    found = [
        StoredExperts(name, _holder(name, names), own)
        for name, own in layers.items()
        if _is_quantized(own, reader)
    ]
    for module in (each for layer in found for each in layer.modules):
        del modules[module]
    return found


def _holder(name: str, names: Names) -> str:
    keys = (f"{name}.{_STACKS[1]}", *(f"{name}.0.{down}.weight" for *_, down in _PROJECTIONS))
    if (place := next(filter(None, map(names.place, keys)), None)) is None:
        raise InputError(f"{name} is quantised, but the model has no such layer of experts")
    return place.module


def _is_quantized(modules: Mapping[str, Files], reader: Reader) -> bool:
    names = (name.replace(_STACKS[0], "weight") for files in modules.values() for name in files)
    return not reader.marker.isdisjoint(names)
