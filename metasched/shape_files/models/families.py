"""The commonest families of models, read without transformers, which takes seconds to import.

Names, sizes and plans are those of transformers' classes. The tests compare the two.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.shape_files.models.layers import Layer, Linear, Model
from metasched.shape_files.rows import typed_number

BERT_LIKE = ("bert", "roberta", "xlm-roberta", "camembert")
# What each class takes for an omitted num_key_value_heads, head_dim and vocab_size. None is derived.
LLAMA_LIKE = {
    "llama": (None, None, 32000),
    "mistral": (8, None, 32000),
    "qwen2": (32, None, 151936),
    "qwen3": (32, 128, 151936),
    "gemma": (16, 256, 256000),
    "gemma2": (4, 256, 256000),
    "gemma3_text": (4, 256, 262208),
    "phi3": (None, None, 32064),
    "olmo2": (None, None, 50304),
    "granite": (None, None, 32000),
}
_MOST_BLOCKS = 4096


class NeedsTransformers(InputError):
    """Only the model's own class can tell."""


def read_family(config: Mapping[str, Any]) -> Model:
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    kind, classes = text.get("model_type") or config.get("model_type"), str(config.get("architectures") or "")
    model = Model([], [key for key in config if key.endswith(("vision_config", "audio_config"))])
    if not kind and ("n_embd" in text or not classes or "Llama" in classes):
        kind = "gpt2" if "n_embd" in text else "llama"
        model.notes.append(f"the config has no model_type, and is read as {kind}")
    if kind not in ("gpt2", *BERT_LIKE, *LLAMA_LIKE):
        raise NeedsTransformers(f"the model type {kind!r} is not built in")
    if text.get("add_cross_attention"):
        raise NeedsTransformers("cross-attention is not built in")
    block, output = (
        _gpt2(text) if kind == "gpt2" else _bert(text) if kind in BERT_LIKE else _llama(text, kind)
    )
    depth = _size(text, "n_layer" if kind == "gpt2" else "num_hidden_layers")
    for index in range(whole_number("the number of layers", depth, most=_MOST_BLOCKS)):
        model.layers += [replace(layer, name=layer.name.format(index)) for layer in block]
    if output and (not classes or any(word in classes for word in ("LM", "Generation", "Heads"))):
        model.layers.append(output)
    else:
        model.left_out.append("any pooler or head for a task")
    if text is not config:
        model.layers = [_in_multimodal(layer) for layer in model.layers]
    return model


def _in_multimodal(layer: Layer) -> Layer:
    """Checkpoints put the language model under either of two prefixes."""
    inner = layer.name.replace("model.", "model.language_model.", 1)
    return replace(layer, stored_as=(f"language_model.{layer.name}", inner))


def _size(config: Mapping[str, Any], key: str, omitted: int | None = None, null: int | None = None) -> int:
    """A class derives a size that is null, even where it has a fixed one for a key that is omitted."""
    if config.get(key) is not None:
        return whole_number(key, typed_number(key, config[key]))
    if (size := null if key in config else omitted or null) is None:
        raise NeedsTransformers(f"the config has no {key}")
    return size


def _gpt2(config: Mapping[str, Any]) -> tuple[list[Linear], Linear | None]:
    width = _size(config, "n_embd")
    inner = _size(config, "n_inner", null=4 * width)
    sizes = {"attn.c_attn": (3 * width, width), "attn.c_proj": (width, width)}
    sizes |= {"mlp.c_fc": (inner, width), "mlp.c_proj": (width, inner)}
    # Its Conv1D layers store their weights as [K, N].
    block = [Linear(f"transformer.h.{{}}.{name}", n, k, True, "nn") for name, (n, k) in sizes.items()]
    return block, Linear("lm_head", _size(config, "vocab_size"), width, role="output")


def _bert(config: Mapping[str, Any]) -> tuple[list[Linear], Linear | None]:
    width, inner = _size(config, "hidden_size"), _size(config, "intermediate_size")
    attention = ("self.query", "self.key", "self.value", "output.dense")
    sizes = {f"attention.{name}": (width, width) for name in attention}
    sizes |= {"intermediate.dense": (inner, width), "output.dense": (width, inner)}
    return [Linear(f"encoder.layer.{{}}.{name}", n, k, True) for name, (n, k) in sizes.items()], None


def _llama(config: Mapping[str, Any], kind: str) -> tuple[list[Linear], Linear | None]:
    size, (usual_kv_heads, usual_head, usual_vocabulary) = partial(_size, config), LLAMA_LIKE[kind]
    width, inner, heads = size("hidden_size"), size("intermediate_size"), size("num_attention_heads")
    head = size("head_dim", usual_head, width // heads)
    queries, keys = heads * head, size("num_key_value_heads", usual_kv_heads, heads) * head
    biased = bool(config.get("attention_bias")) and kind not in ("mistral", "qwen2", "phi3")
    mlp_biased = bool(config.get("mlp_bias")) and kind in ("llama", "granite")
    if kind == "phi3":
        attention, mlp = {"qkv_proj": queries + 2 * keys}, {"gate_up_proj": 2 * inner}
    else:
        attention = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        mlp = {"gate_proj": inner, "up_proj": inner}
    together = 1 if kind in ("phi3", "olmo2") else head  # these two gather the slices before they attend
    block = [
        *(
            Linear(f"self_attn.{name}", n, width, biased or kind == "qwen2", split="n", head=together)
            for name, n in attention.items()
        ),
        Linear("self_attn.o_proj", width, queries, biased, split="k"),
        *(Linear(f"mlp.{name}", n, width, mlp_biased, split="n") for name, n in mlp.items()),
        Linear("mlp.down_proj", width, inner, mlp_biased, split="k"),
    ]
    output = Linear("lm_head", size("vocab_size", usual_vocabulary), width, role="output", split="n")
    return [replace(layer, name=f"model.layers.{{}}.{layer.name}") for layer in block], output
