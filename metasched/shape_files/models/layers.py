"""A model's layers as plain values, and the products that they compute on one device."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from metasched.errors import InputError
from metasched.integers import ceil_div
from metasched.shape_files.rows import Reading
from metasched.workload.quantized import ROUNDED_WITH

# Siblings that read one input, which servers multiply as one layer, and that layer's name.
_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "query", "key", "value"), "qkv"),
    **dict.fromkeys(("q", "k", "v", "q_lin", "k_lin", "v_lin"), "qkv"),
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3", "wi_0", "wi_1"), "gate_up"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "qkv_a"),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), "in_proj_qkvz"),
    **dict.fromkeys(("in_proj_b", "in_proj_a"), "in_proj_ba"),
}
# Here the query reads another input than the key and the value do.
_CROSS_QUERY = re.compile(r"(cross|encoder_attn|encdec)[\w.]*\.q\w*$", re.IGNORECASE)
# The commonest layers have one name, whichever model they are in.
_GROUPS = {
    **dict.fromkeys(("self_attn.qkv", "self_attn.qkv_proj", "attn.c_attn", "attention.self.qkv"), "qkv"),
    **dict.fromkeys(("self_attn.o_proj", "attn.c_proj", "attention.output.dense"), "attention_out"),
    **dict.fromkeys(("mlp.gate_up", "mlp.gate_up_proj"), "gate_up"),
    **dict.fromkeys(("mlp.c_fc", "intermediate.dense"), "up"),
    **dict.fromkeys(("mlp.down_proj", "mlp.c_proj", "output.dense"), "down"),
}


@dataclass(frozen=True)
class Format:
    """How a layer is quantised: `weights` or `scaling` as in `Matmul`, or the name of a scheme we lack."""

    weights: str | None = None
    scaling: str | None = None
    lacking: str | None = None

    def values(self, dtype: Any) -> dict[str, Any]:
        """For a model whose activations are of `dtype`."""
        if self.lacking:
            raise InputError(f"the quantisation {self.lacking} is not supported")
        if self.scaling:
            return {"dtype": "fp8", "out_dtype": dtype, "layout": "nt", "scaling": self.scaling}
        return {"dtype": dtype} | ({"layout": "nt", "weights": self.weights} if self.weights else {})

    def expert_values(self, dtype: Any, reading: Reading) -> dict[str, Any]:
        """A layer of experts takes 16-bit activations, and rounds them to fp8 itself."""
        if self.lacking or not self.scaling:
            return self.values(dtype)
        if self.scaling == "tensor":
            reading.note("experts give each row of activations an fp8 scale, and not the whole tensor")
        scaling = "block" if self.scaling == "block" else "row"
        return {"dtype": dtype, "layout": "nt", "weights": ROUNDED_WITH[scaling], "scaling": scaling}


@dataclass(frozen=True)
class Linear:
    name: str  # its path in the model
    n: int
    k: int
    bias: bool = False
    layout: str = "nt"
    batch: int = 1  # the blocks of a block-diagonal layer
    role: Literal["", "output", "router", "wide"] = ""  # a wide layer is one that transformers never narrows
    split: Literal["", "n", "k"] = ""  # what tensor parallelism divides
    head: int = 1  # rows that must stay on one device
    format: Format = Format()
    stored_as: tuple[str, ...] = field(default=(), compare=False)  # its paths in checkpoints


@dataclass(frozen=True)
class ExpertLayer:
    name: str
    hidden: int
    inner: int
    experts: int
    top_k: int
    activation: str | None = "silu"  # as in `Experts`; None where that cannot compute the layer
    gated: bool = True
    layout: str = "nt"
    interleaved: bool = False
    bias: bool = False
    format: Format = Format()
    stored_as: tuple[str, ...] = field(default=(), compare=False)


Layer = Linear | ExpertLayer


@dataclass
class Model:
    layers: list[Layer]
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def group_of(name: str) -> str:
    """A layer's path within its block."""
    short = re.sub(r"^.*\.[0-9]+\.(?=.*\D)", "", name)
    return "lm_head" if short.endswith(".lm_head") else _GROUPS.get(short, short)


def expert_rows(
    layer: ExpertLayer, tokens: int | range, dtype: Any, reading: Reading
) -> list[dict[str, Any]]:
    """An `Experts`. Where no kernel has the layer's gate, its two products as `GroupedMatmul`."""
    if layer.top_k > layer.experts:
        raise InputError(f"a token cannot go to {layer.top_k} of {layer.experts} experts")
    if "routing" not in reading.defaults:
        reading.note(f"experts ({layer.top_k} of {layer.experts}) are timed on uniform routing (--routing)")
    least, most = (tokens[0], tokens[-1]) if isinstance(tokens, range) else (tokens, tokens)
    common = {"layout": layer.layout} | layer.format.expert_values(dtype, reading)
    if layer.activation:
        names = ("hidden", "inner", "experts", "top_k", "activation", "interleaved", "bias")
        own = {name: getattr(layer, name) for name in names}
        return [{"group": "experts", "min_tokens": least, "tokens": most} | own | common]
    reading.note("no kernel has these experts' gate, so their two products are listed without it")
    common |= {
        "kind": "grouped",
        "min_m": least * layer.top_k,
        "m": most * layer.top_k,
        "groups": layer.experts,
    }
    up = "experts.gate_up" if layer.gated else "experts.up"
    return [
        common | {"group": up, "n": layer.inner * (1 + layer.gated), "k": layer.hidden},
        common | {"group": "experts.down", "n": layer.hidden, "k": layer.inner},
    ]


def unbatched_if_quantized(values: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """A product with packed weights, or with more scales than one a tensor, takes no batch."""
    batch = values.get("batch", 1)
    if batch == 1 or not (values.get("weights") or values.get("scaling") in ("row", "block")):
        return values
    reading.note("quantised products have no batch, so each block counts as a product of its own")
    return values | {"batch": 1, "count": values.get("count", 1) * batch}


def sharded(layers: Sequence[Layer], ways: int, reading: Reading) -> list[Layer]:
    """What one of `ways` devices holds."""
    if not any(isinstance(each, ExpertLayer) or (each.split and each.role != "output") for each in layers):
        raise InputError("this model has no plan for tensor parallelism, so --tp cannot shard it")
    whole = {group_of(each.name): None for each in layers if isinstance(each, Linear) and not each.split}
    if whole:
        reading.note(f"the model's plan leaves these whole on every device: {', '.join(whole)}")
    return [_shard(layer, ways, reading) for layer in layers]


def _shard(layer: Layer, ways: int, reading: Reading) -> Layer:
    def part(size: int, what: str) -> int:
        if size % ways:
            raise InputError(f"--tp {ways} does not divide the {size} {what} of {group_of(layer.name)}")
        return size // ways

    if isinstance(layer, ExpertLayer):
        reading.note("every device holds a slice of each expert; expert parallelism is not modelled")
        return replace(layer, inner=part(layer.inner, "inner columns"))
    if layer.split == "k":
        return replace(layer, k=part(layer.k, "inputs"))
    if not layer.split:
        return layer
    if layer.role == "output":  # a vocabulary need not divide, and the largest slice sets the time
        return replace(layer, n=ceil_div(layer.n, ways))
    heads = layer.n // layer.head
    if layer.head > 1 and heads < ways and ways % heads == 0 and not layer.name.endswith("q_proj"):
        reading.note(f"there are only {heads} key and value heads, so each device gets a copy of one")
        return replace(layer, n=layer.head)
    return replace(layer, n=layer.head * part(heads, "heads" if layer.head > 1 else "outputs"))


def fused(layers: Sequence[Layer]) -> Iterator[Layer]:
    """Only layers that are stored and sharded alike can be joined."""
    families: dict[Any, list[Any]] = {}
    for layer in layers:
        parent, _, leaf = layer.name.rpartition(".")
        key: Layer = layer
        if isinstance(layer, Linear) and leaf in _FUSED and not _CROSS_QUERY.search(layer.name):
            key = replace(layer, name=f"{parent}.{_FUSED[leaf]}", n=0, bias=False, head=1)
        families.setdefault(key, []).append(layer)
    for joined, members in families.items():
        n, bias = (sum(getattr(each, name, 0) for each in members) for name in ("n", "bias"))
        yield members[0] if len(members) == 1 else replace(joined, n=n, bias=bool(bias))
