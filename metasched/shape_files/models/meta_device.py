"""Reads the layers off the model that transformers builds on the meta device, where weights take no memory.

Classes come from transformers itself and never through its Auto loaders, so no repository's code can run.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from metasched.errors import InputError, summary
from metasched.kinds.grouped.library import gate_of
from metasched.shape_files.models.layers import ExpertLayer, Layer, Linear, Model, group_of

# These name code or weights to fetch: an attention implementation may be a repository of kernels.
_NOT_FOR_BUILDING = re.compile(r"auto_map|quantization_config|.*_implementation\w*|use_pretrained_backbone")
_HEADS = ("FOR_IMAGE_TEXT_TO_TEXT_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_CAUSAL_LM_", "")
_TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def read_model(config: Mapping[str, Any]) -> Model:
    model, found = build(config), Model([])
    if str(config.get("model_type")) not in transformers.CONFIG_MAPPING:
        found.notes.append(f"the model type {config.get('model_type')!r} is read as {type(model).__name__}")
    text = model.config.get_text_config()
    language = (model.get_decoder(), model.get_output_embeddings()) if text is not model.config else (model,)
    inside = {module for part in language if part is not None for module in part.modules()}
    stored_as, left_out = _checkpoint_names(model), dict[str, None]()
    for name, module in model.named_modules():
        weights = {key: each for key, each in module.named_parameters(recurse=False) if each.ndim > 1}
        if not weights or isinstance(module, torch.nn.Embedding):
            continue
        if module not in inside:
            left_out[re.sub(r"^((?:model\.)?\w+).*", r"\1", name)] = None
        elif layer := _layer(model, name, module, weights):
            if isinstance(layer, Linear):
                left_out |= {group_of(f"{name}.{key}"): None for key in list(weights)[1:]}
            parameter = next((key for key in weights if key.startswith("down")), "weight")
            found.layers.append(replace(layer, stored_as=stored_as(f"{name}.{parameter}")))
        else:
            left_out |= {
                group_of(f"{name}.{key}").removesuffix(".weight").lstrip("."): None for key in weights
            }
    found.left_out = list(left_out)
    if getattr(model.config, "is_encoder_decoder", False):
        found.notes.append("the encoder and the decoder are given the same numbers of tokens")
    blocks = {tuple(re.findall(r"\.[0-9]+\.", layer.name)) for layer in found.layers} - {()}
    if len(blocks) == 1 and getattr(text, "num_hidden_layers", 1) > 1:
        found.notes.append(f"the model's {text.num_hidden_layers} layers share one block, which counts once")
    return found


def build(config: Mapping[str, Any]) -> Any:
    kind, names = str(config.get("model_type")), config.get("architectures")
    named: Any = getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
    if not (isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)):
        named = None
    if not (known := kind in transformers.CONFIG_MAPPING) and named is None:
        raise InputError(
            f"transformers {transformers.__version__} does not know the model type {kind!r}, "
            "and a repository's own code is never run"
        )
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        config_class: Any = transformers.CONFIG_MAPPING[kind] if known else named.config_class
        if named and "text_config" not in named.config_class.sub_configs:  # a language model by itself
            config = config.get("text_config") or config
            config_class = named.config_class if "text_config" in config_class.sub_configs else config_class
        # Left to itself, a class may choose an attention whose kernels it downloads.
        settings = config_class.from_dict(_for_building(config), attn_implementation="eager")
        mappings = (getattr(transformers, f"MODEL_{head}MAPPING") for head in _HEADS)
        model_class = named or next(each[config_class] for each in mappings if config_class in each)
        with torch.device("meta"):
            return model_class(settings)
    except Exception as error:  # each model checks its config in its own way
        raise InputError(f"transformers cannot build this {kind} model: {summary(error, 300)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _for_building(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _for_building(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not _NOT_FOR_BUILDING.fullmatch(key)
    }


def _checkpoint_names(model: Any) -> Callable[[str], tuple[str, ...]]:
    """transformers renames layers as it loads them, and a quantisation's lists have the stored names."""
    undoing = []
    for transform in reversed(get_model_conversion_mapping(model)):
        try:
            undoing.append(transform.reverse_transform())
        except (NotImplementedError, ValueError):
            continue  # transformers cannot save such a weight in its old form either

    def stored_as(parameter: str) -> tuple[str, ...]:
        # Which renamings a checkpoint needed is known only from its weights, so each may or may not apply.
        names = {parameter: None}
        for transform in undoing:
            names |= {transform.rename_source_key(name)[0]: None for name in names}
        return tuple(name.removesuffix(".weight").replace("*", "0") for name in names)

    return stored_as


@cache
def _multiplies_by(module_class: Any, key: str) -> bool:
    """Routers and the like hold a bare matrix, and only their code says what it is for."""
    return bool(re.search(rf"\blinear\([^\n]*self\.{key}\b", inspect.getsource(module_class.forward)))


def _layer(model: Any, name: str, module: Any, weights: Mapping[str, Any]) -> Layer | None:
    if re.search(r"(?<!shared_)\bexperts\b", name):
        return _experts(model, name, module, weights)
    routes = re.search(r"Router|Gat(e|ing)$", type(module).__name__) or re.search(r"\brouter\b|\.gate$", name)
    if isinstance(module, Conv1D):
        return Linear(name, module.weight.shape[1], module.weight.shape[0], True, "nn")
    key = "weight" if "weight" in weights else next(iter(weights))
    is_linear = "Linear" in type(module).__name__ or isinstance(module, torch.nn.Linear)
    if weights[key].ndim != 2 or not (is_linear or routes or _multiplies_by(module.__class__, key)):
        return None
    (n, k), blocks = weights[key].shape, getattr(module, "n_groups", 1)
    layer = Linear(name, n // blocks, k, getattr(module, "bias", None) is not None, batch=blocks)
    wide = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    if module is model.get_output_embeddings():
        layer = replace(layer, role="output")
    elif routes or not is_linear or any(f".{each}." in f".{name}." for each in wide):
        layer = replace(layer, role="router" if routes else "wide")
    style = next((each for path, each in (model.tp_plan or {}).items() if fnmatchcase(name, path)), "")
    head = getattr(model.get_submodule(name.rpartition(".")[0]), "head_dim", None)
    if style == "colwise" and name.endswith(("q_proj", "k_proj", "v_proj")) and head and n % head == 0:
        layer = replace(layer, head=head)
    return replace(layer, split="n" if "colwise" in style else "k" if "rowwise" in style else "")


def _experts(model: Any, name: str, module: Any, weights: Mapping[str, Any]) -> ExpertLayer:
    stacks = {key: each for key, each in weights.items() if each.ndim == 3}
    down, text = stacks.pop("down_proj", None), model.config.get_text_config()
    block = model.get_submodule(name.rpartition(".")[0])
    counts = [getattr(each, "top_k", None) for each in block.modules()]
    top_k = next((each for each in counts + [getattr(text, key, None) for key in _TOP_K] if each), None)
    if down is None or not stacks or not isinstance(top_k, int):
        raise InputError(
            f"the experts in {name} ({type(module).__name__}) are of a form that is not supported"
        )
    (experts, hidden, inner), up = down.shape, next(iter(stacks.values()))
    if transposed := getattr(module, "is_transposed", up.shape[2] != hidden):
        hidden, inner = inner, hidden
    gated = sum(each.numel() for each in stacks.values()) == 2 * down.numel()
    plain = gated and hasattr(module, "_apply_gate") and not getattr(module, "has_post_expert_norm", False)
    activation, interleaved = (gate_of(module) if plain else None) or (None, False)
    details = "nn" if transposed else "nt", interleaved, getattr(module, "has_bias", False)
    return ExpertLayer(name, hidden, inner, experts, top_k, activation, gated, *details)
