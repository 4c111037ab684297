"""The linear layers of a transformer, from its Hugging Face `config.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.shape_files.rows import RawRows, typed_number

_BERT_LIKE = ("bert", "roberta", "xlm-roberta", "camembert")
_LLAMA_LIKE = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "phi3",
    "olmo2",
    "granite",
)


@dataclass(frozen=True)
class _Layer:
    name: str
    n: int
    k: int
    count: int
    bias: bool = False
    layout: str = "nt"


def looks_like_config(value: Any) -> bool:
    return isinstance(value, dict) and bool({"model_type", "hidden_size", "n_embd"} & value.keys())


def config_rows(config: Mapping[str, Any], tokens: Sequence[int], defaults: Mapping[str, Any]) -> RawRows:
    """A config says how a model was saved and not how it is run, so here `defaults` take precedence."""
    if not tokens:
        raise InputError("a model's config needs the numbers of tokens, as in --tokens 1,16,2048")
    if isinstance(config.get("text_config"), dict):
        config = {**config, **config["text_config"]}
    for layer in _layers(config):
        for count in tokens:
            values = {"m": count, "n": layer.n, "k": layer.k, "count": layer.count, "group": layer.name}
            values |= {
                "layout": layer.layout,
                "bias": layer.bias,
                "dtype": config.get("dtype") or config.get("torch_dtype"),
            }
            yield f"layer {layer.name}", partial(dict[str, Any], values | dict(defaults))


def _layers(config: Mapping[str, Any]) -> list[_Layer]:
    def size(key: str, default: int | None = None) -> int:
        if config.get(key) is None and default is None:
            raise InputError(f"the config has no {key}")
        return whole_number(key, default if config.get(key) is None else typed_number(key, config[key]))

    kind = config.get("model_type") or ("gpt2" if "n_embd" in config else "llama")
    if kind == "gpt2":
        width, depth = size("n_embd"), size("n_layer")
        # Its Conv1D layers store their weights as [K, N].
        blocks = _plain_blocks(width, size("n_inner", 4 * width), depth, "nn")
        return [*blocks, _Layer("lm_head", size("vocab_size"), width, 1)]
    if kind not in (*_BERT_LIKE, *_LLAMA_LIKE):
        raise InputError(
            f"the model type {kind!r} is not known; known are gpt2, {', '.join(_BERT_LIKE + _LLAMA_LIKE)}"
        )
    width, inner, depth = size("hidden_size"), size("intermediate_size"), size("num_hidden_layers")
    if kind in _BERT_LIKE:
        return _plain_blocks(width, inner, depth, "nt")
    heads = size("num_attention_heads")
    head, biased = size("head_dim", width // heads), bool(config.get("attention_bias"))
    return [
        _Layer(
            "qkv",
            (heads + 2 * size("num_key_value_heads", heads)) * head,
            width,
            depth,
            biased or kind == "qwen2",
        ),
        _Layer("attention_out", width, heads * head, depth, biased),
        _Layer("gate_up", 2 * inner, width, depth, bool(config.get("mlp_bias"))),
        _Layer("down", width, inner, depth, bool(config.get("mlp_bias"))),
        *([_Layer("lm_head", size("vocab_size"), width, 1)] if "vocab_size" in config else []),
    ]


def _plain_blocks(width: int, inner: int, depth: int, layout: str) -> list[_Layer]:
    sizes = {
        "qkv": (3 * width, width),
        "attention_out": (width, width),
        "up": (inner, width),
        "down": (width, inner),
    }
    return [_Layer(name, n, k, depth, True, layout) for name, (n, k) in sizes.items()]
