"""The products of a model, from its Hugging Face `config.json`."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from metasched.errors import InputError
from metasched.shape_files.models.building import built_model
from metasched.shape_files.models.families import NeedsTransformers, read_family
from metasched.shape_files.models.layers import (
    ExpertLayer,
    Layer,
    Model,
    expert_rows,
    fused,
    group_of,
    sharded,
    unbatched_if_quantized,
)
from metasched.shape_files.models.locating import quantization_beside, quantization_in
from metasched.shape_files.models.quantization import quantized
from metasched.shape_files.rows import OF_A_MODEL, RawRows, Reading
from metasched.workload import Matmul
from metasched.workload.derived import buckets
from metasched.workload.dtypes import known_dtype
from metasched.workload.kinds import field_names, kind_with

_NAMES_A_FORMAT = re.compile(r"(?<![a-z0-9])((nv|mx)?fp[48]|awq|gptq|int[48]|w[48]a(4|8|16))(?![a-z0-9])")
_DRAFT_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def looks_like_config(value: Any) -> bool:
    keys = {"model_type", "architectures", "hidden_size", "n_embd"}
    return isinstance(value, dict) and bool(keys & value.keys()) and not {"m", "n", "k"} <= value.keys()


def config_rows(config: Mapping[str, Any], path: Path, reading: Reading) -> RawRows:
    if not (tokens := reading.tokens or reading.usual_tokens):
        raise InputError("a model's config needs the numbers of tokens, as in --tokens 1,16,2048")
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    layers = _model(config, text, reading).layers
    saved_as = (each.get(key) for each in (text, config) for key in ("dtype", "torch_dtype"))
    # A config says how a model was saved and not how it is run, so here the options take precedence.
    options = dict(reading.defaults)
    dtype = options.pop("dtype", None) or next(filter(None, saved_as), None)
    if settings := quantization_in(config) or quantization_beside(path):
        layers = quantized(layers, settings, config, reading)
        if "dtype" not in reading.defaults and getattr(known_dtype(dtype), "size", 0) != 2:
            reading.note("the config names no 16-bit type for the activations; bf16 is the default (--dtype)")
            dtype = "bf16"
    elif hint := _NAMES_A_FORMAT.search("/".join(Path(reading.source).parts[-2:]).lower()):
        reading.note(
            f"the name says {hint[0]}, but nothing in the config or beside it does: it is read as dense"
        )
    if reading.tp > 1:
        layers = sharded(layers, reading.tp, reading)
    alike = Counter(
        replace(layer, name=group_of(layer.name))
        for layer in (fused(layers) if reading.layers == "fused" else layers)
    )
    for form in dict.fromkeys(layer.format for layer in alike if layer.format.lacking):
        names = dict.fromkeys(layer.name for layer in alike if layer.format == form)
        yield f"layers {', '.join(names)}", partial(form.values, dtype)
    for layer, count in alike.items():
        if layer.format.lacking:
            continue
        for values in (each for rows in tokens for each in _products(layer, rows, dtype, reading)):
            # An option goes to the layers that have such a field, as --routing does to the experts.
            own = {name: value for name, value in options.items() if name in field_names(kind_with(values))}
            if "weights" in own and isinstance(layer, ExpertLayer):
                values["layout"] = "nt"
            values |= {"count": count, OF_A_MODEL: True} | own
            yield f"layer {values['group']}", partial(unbatched_if_quantized, values, reading)


def _model(config: Mapping[str, Any], text: Mapping[str, Any], reading: Reading) -> Model:
    try:
        model = read_family(config)
    except NeedsTransformers as reason:
        model = built_model(config, str(reason))
    if not model.layers:
        raise InputError("this model has no linear layers")
    drafts = ["the layers that predict further tokens"] * any(text.get(key) for key in _DRAFT_LAYERS)
    if left_out := model.left_out + drafts:
        reading.note(f"left out: {', '.join(left_out)}")
    for note in model.notes:
        reading.note(note)
    return model


def _products(layer: Layer, tokens: int | range, dtype: Any, reading: Reading) -> list[dict[str, Any]]:
    if isinstance(layer, ExpertLayer):
        return expert_rows(layer, tokens, dtype, reading)
    least, most = (tokens[0], tokens[-1]) if isinstance(tokens, range) else (None, tokens)
    rows: list[dict[str, Any]] = [{"m": most, "min_m": least}]
    if least and layer.batch > 1:
        reading.note("a batched product has one M, so it stands at the top of each bucket of a range")
        rows = [{"m": bucket.m} for bucket in buckets(Matmul(most, 1, 1, min_m=least))]
    own = {"n": layer.n, "k": layer.k, "batch": layer.batch, "layout": layer.layout, "bias": layer.bias}
    return [each | own | {"group": layer.name} | layer.format.values(dtype) for each in rows]
