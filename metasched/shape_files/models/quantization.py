"""From a model's `quantization_config` to the format of each layer."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fnmatch import translate
from typing import Any

from metasched.errors import InputError
from metasched.shape_files.models.layers import ExpertLayer, Format, Layer
from metasched.shape_files.rows import Reading, typed_number

Settings = Mapping[str, Any]
Rule = Callable[[Layer], Format]

_DENSE = Format()
_LISTS_LEFT_ALONE = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_MODELOPT = {
    "FP8": Format(scaling="tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": Format(scaling="row"),
    "FP8_PB_WO": Format(weights="fp8:b128"),
    "NVFP4": Format(weights="nvfp4"),
    "W4A16_NVFP4": Format(weights="nvfp4"),
    "MXFP4": Format(weights="mxfp4"),
}


def quantized(layers: Iterable[Layer], settings: Any, config: Settings, reading: Reading) -> list[Layer]:
    try:
        method = (
            str(settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else ""))
            .strip()
            .lower()
        )
        if method not in _METHODS:
            known = ", ".join(_METHODS)
            raise InputError(f"the quantisation {method or dict(settings)!r} is not supported; {known} are")
        rule = _METHODS[method]({"expert_dtype": config.get("expert_dtype"), **settings})
        # No quantiser touches a router, whether or not its list says so.
        found = [
            each if getattr(each, "role", "") in ("router", "wide") else replace(each, format=rule(each))
            for each in layers
        ]
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise InputError(
            f"its quantization_config cannot be read ({type(error).__name__}: {error})"
        ) from error
    if all(each.format == _DENSE for each in found) and (method != "modelopt" or settings.get("quant_algo")):
        raise InputError(
            f"its {method} quantisation applies to none of the model's layers, as they are named here"
        )
    if any(each.format.weights in ("nvfp4", "mxfp4") for each in found):
        reading.note(
            "fp4 weights are multiplied with 16-bit activations, as on GPUs without fp4 tensor cores"
        )
    return found


def _paths(layer: Layer) -> list[str]:
    """A checkpoint has each expert apart, and the first stands for them all."""
    return [layer.name, *layer.stored_as, *[f"{layer.name}.0.down_proj"] * isinstance(layer, ExpertLayer)]


def _parts(layer: Layer) -> list[str]:
    """Every run of whole words in its paths: lists name a layer by its block, its end or its middle."""
    paths = [path.split(".") for path in _paths(layer)]
    return [".".join(words[i:j]) for words in paths for j in range(len(words), 0, -1) for i in range(j)]


def _among(patterns: Iterable[str]) -> Callable[[Layer], bool]:
    """A pattern is a name, a glob, or a regular expression after `re:`."""
    names = set(patterns)
    expressions = [each[3:] for each in names if each.startswith("re:")]
    globs = [each for each in names if "*" in each and not each.startswith("re:")]
    expressions += [translate(each + below) for each in globs for below in ("", ".*")]
    either = re.compile("|".join(f"(?:{each})" for each in expressions) or "(?!)")
    return lambda layer: not names.isdisjoint(_parts(layer)) or any(map(either.match, _paths(layer)))


def _unless_listed(settings: Settings, rule: Rule, lists: Iterable[str] = _LISTS_LEFT_ALONE) -> Rule:
    listed = _among(pattern for key in lists for pattern in settings.get(key) or ())
    return lambda layer: _DENSE if listed(layer) else rule(layer)


def _in_blocks(settings: Settings, form: Format, lists: Iterable[str] = _LISTS_LEFT_ALONE) -> Rule:
    """These methods quantise the blocks, and leave the output layer alone without saying so."""

    def rule(layer: Layer) -> Format:
        return _DENSE if getattr(layer, "role", "") == "output" and not settings.get("lm_head") else form

    return _unless_listed(settings, rule, lists)


def _integers(method: str, bits: Any, group: Any, symmetric: bool) -> Format:
    bits, group = typed_number("bits", bits), group and typed_number("group_size", group)
    if bits == 4 and group in (32, 64, 128):
        return Format(weights=f"int4:g{group}")
    if bits == 8 and group in (None, -1) and symmetric:
        return Format(weights="int8")
    scales = "a scale for each row" if group in (None, -1) else f"groups of {group}"
    return Format(lacking=f"{method} with {bits} bits{' and zero points' * (not symmetric)} and {scales}")


def _awq(settings: Settings) -> Rule:
    bits, group = (
        settings.get("bits", settings.get("w_bit")),
        settings.get("group_size", settings.get("q_group_size")),
    )
    return _in_blocks(
        settings, _integers("awq", bits or 4, group or 128, not settings.get("zero_point", True))
    )


def _gptq(settings: Settings) -> Rule:
    overrides = settings.get("dynamic") or {}
    if any(not pattern.startswith("-:") for pattern in overrides):
        raise InputError("the quantisation gptq with `dynamic` settings for single layers is not supported")
    form = _integers("gptq", settings["bits"], settings.get("group_size", 128), settings.get("sym", True))
    rule, skipped = _in_blocks(settings, form), _among(f"re:{pattern[2:]}" for pattern in overrides)
    only = [name for names in settings.get("modules_in_block_to_quantize") or () for name in names]
    chosen = _among(only or ["*"])
    return lambda layer: rule(layer) if chosen(layer) and not skipped(layer) else _DENSE


def _fp8(settings: Settings) -> Rule:
    block, form = settings.get("weight_block_size"), Format(scaling="tensor")
    if "e4m3" not in settings.get("fmt", "e4m3"):
        form = Format(lacking=f"fp8 as {settings['fmt']}")
    elif block:
        form = (
            Format(scaling="block")
            if list(block) == [128, 128]
            else Format(lacking=f"fp8 in blocks of {block}")
        )
    # ModelOpt may have narrowed some layers further. Then `ignore` lists those that it left as fp8.
    narrowed = _listed_formats(settings)
    rule = _in_blocks(
        settings, form, _LISTS_LEFT_ALONE[:2] if "quantized_layers" in settings else _LISTS_LEFT_ALONE
    )

    def with_experts(layer: Layer) -> Format:
        if (listed := narrowed(layer)) != _DENSE:
            return listed
        fp4 = isinstance(layer, ExpertLayer) and settings["expert_dtype"] == "fp4"
        return Format(weights="mxfp4") if fp4 else rule(layer)

    return with_experts


def _modelopt_format(settings: Settings) -> Format:
    name = str(settings["quant_algo"]).upper()
    if name == "W4A16_AWQ":
        return _integers(name, 4, settings.get("group_size", 128), True)
    return _MODELOPT.get(name, Format(lacking=name))


def _listed_formats(settings: Settings) -> Rule:
    formats = {
        name: _modelopt_format(each) for name, each in (settings.get("quantized_layers") or {}).items()
    }
    return lambda layer: next((formats[part] for part in _parts(layer) if part in formats), _DENSE)


def _modelopt(settings: Settings) -> Rule:
    if settings.get("quant_algo") is None:  # only the cache of keys and values is quantised
        return lambda _: _DENSE
    if settings["quant_algo"] == "MIXED_PRECISION" and settings.get("quantized_layers"):
        return _listed_formats(settings)
    return _in_blocks(settings, _modelopt_format(settings))


def _compressed_format(group: Settings) -> Format:
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights:
        return _DENSE
    kind, size = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}", weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    if strategy == "block" and list(weights["block_structure"]) != [128, 128]:
        strategy = f"blocks of {weights['block_structure']}"
    activations = f"{inputs.get('type', 'int')}{inputs.get('num_bits', 8)}" if inputs else "16-bit"
    if kind == "float4" and size in (16, 32):
        return Format(weights="nvfp4" if size == 16 else "mxfp4")
    if kind == "float8" and strategy in ("tensor", "channel", "block"):
        if not inputs:
            return Format(weights="fp8:b128" if strategy == "block" else "fp8")
        if activations == "float8":
            by_row = strategy == "channel" or inputs.get("strategy") == "token"
            return Format(scaling="block" if strategy == "block" else "row" if by_row else "tensor")
    if kind.startswith("int") and not inputs and strategy in ("tensor", "channel", "group"):
        return _integers("compressed-tensors", int(kind[3:]), size, weights.get("symmetric", True))
    return Format(
        lacking=f"compressed-tensors with {kind} weights by {strategy} and {activations} activations"
    )


def _compressed_tensors(settings: Settings) -> Rule:
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise InputError(f"the compression {sparsity} is not supported")
    groups = list(settings["config_groups"].values())
    # A group that names a layer goes before one that takes every Linear.
    named = [(_among(group["targets"]), _compressed_format(group)) for group in groups]
    rest = next((_compressed_format(group) for group in groups if "Linear" in group["targets"]), _DENSE)
    return _unless_listed(settings, lambda layer: next((form for has, form in named if has(layer)), rest))


_METHODS: dict[str, Callable[[Settings], Rule]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "fbgemm_fp8": lambda settings: _in_blocks(settings, Format(scaling="row")),
    "mxfp4": lambda settings: _in_blocks(settings, Format(weights="mxfp4")),
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}
