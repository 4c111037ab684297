"""`load_quantized`: a published checkpoint as a transformers model, packed one layer at a time."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from metasched.errors import InputError
from metasched.torch.quantized.checkpoint import read_packed, read_tensors, scheme_of, tensor_files
from metasched.torch.quantized.expert_loading import StoredExperts, take_experts
from metasched.torch.quantized.joining import lay_out_siblings
from metasched.torch.quantized.layer import make_quantized
from metasched.torch.quantized.naming import Names
from metasched.torch.quantized.readers import Reader, reader_for
from metasched.torch.searching import lasting_location
from metasched.workload import Experts


def load_quantized(
    folder: str | os.PathLike[str],
    *,
    device: Any = "cpu",
    dtype: Any = None,
    db: str | os.PathLike[str] | None = None,
) -> Any:
    """The transformers model in a GPTQ, AWQ, compressed-tensors, fp8, MXFP4 or NVFP4 checkpoint.

    It is in eval mode. Quantised layers become `QuantizedLinear` or `QuantizedExperts`, and the others stay
    as they are. `dtype` is that of the activations and the unquantised weights: by default the checkpoint's.
    Tuned kernels come from `db`.
    """
    import transformers

    path, location = Path(folder).expanduser(), lasting_location(db)
    reader, files = reader_for(scheme_of(path)), tensor_files(path)
    try:
        config = transformers.AutoConfig.from_pretrained(path, local_files_only=True)
        stock = getattr(transformers, config.architectures[0])
    except (AttributeError, TypeError, ValueError, OSError) as error:
        raise InputError(f"transformers has no model for {path / 'config.json'}: {error}") from error
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)  # or transformers would look for the format's own library

    modules: dict[str, dict[str, Path]] = defaultdict(dict)
    names = Names(stock, config)
    for key, file in files.items():
        if not names.is_unused(key):
            module, _, name = key.rpartition(".")
            modules[module][name] = file
    experts = take_experts(modules, reader, names)
    quantized = {
        module: _name_in_model(module, names, stock)
        for module, own in modules.items()
        if reader.marker & own.keys()
    }
    if not quantized and not experts:
        raise InputError(f"{path} holds no layer with a tensor named {' or '.join(sorted(reader.marker))}")
    dtype = dtype or getattr(config, "dtype", None)
    model, layers = _unquantized_part(stock, config, dtype, modules, quantized, experts)
    model.to(device)
    for stored, layer in zip(experts, layers, strict=True):
        stored.pack(model.get_submodule(stored.holder), layer, reader, location)
    for module, name in quantized.items():
        _pack_layer(
            model.get_submodule(name), module, read_tensors(module, modules[module]), reader, location
        )
    if (path / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(path)
    model.config.name_or_path = model.name_or_path = str(path)
    lay_out_siblings(model)
    return model.eval()


def _name_in_model(module: str, names: Names, stock: Any) -> str:
    if (place := names.place(f"{module}.weight".lstrip("."))) is None:
        raise InputError(f"{module} is quantised, but is no layer of {stock.__name__}")
    if place.rearranged:
        raise InputError(
            f"{module} is quantised, but transformers splits, joins or permutes it while loading"
        )
    return place.module


def _unquantized_part(
    stock: Any,
    config: Any,
    dtype: Any,
    modules: Mapping[str, Mapping[str, Path]],
    quantized: Mapping[str, str],
    experts: list[StoredExperts],
) -> tuple[Any, list[Experts]]:
    """transformers loads the model, whose quantised layers have been given empty weights.

    `quantized` gives their names in the model, by those in the checkpoint.
    Also returns what each layer of experts computes.
    """
    computed: list[Experts] = []
    state = {
        f"{module}.{name}".lstrip("."): tensor
        for module in modules.keys() - quantized.keys()
        for name, tensor in read_tensors(module, modules[module]).items()
    }

    def build(model: Any, *arguments: Any, **keywords: Any) -> None:
        stock.__init__(model, *arguments, **keywords)
        computed[:] = [each.hollow(model, state) for each in experts]
        for module, name in quantized.items():
            if type(layer := model.get_submodule(name)) is not torch.nn.Linear:
                raise InputError(
                    f"{module} is quantised, but its class is {type(layer).__name__}, not Linear"
                )
            if layer is model.get_output_embeddings() and config.tie_word_embeddings:
                raise InputError(
                    f"{module} is quantised, and tied to the embedding; set tie_word_embeddings false"
                )
            layer.weight = torch.nn.Parameter(layer.weight.new_empty(0, 0))
            state[f"{module}.weight"] = torch.empty(0, 0, device="cpu")  # the model is built on meta
            if layer.bias is not None and "bias" in modules[module]:
                state[f"{module}.bias"] = read_tensors(module, {"bias": modules[module]["bias"]})["bias"]

    saved_in = (
        torch.bfloat16 if any(each.dtype is torch.bfloat16 for each in state.values()) else torch.float16
    )
    hollow: Any = type(stock.__name__, (stock,), {"__init__": build, "__module__": stock.__module__})
    model, found = hollow.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype or saved_in, output_loading_info=True
    )
    model.__class__ = stock
    if missing := sorted(found["missing_keys"]):
        raise InputError(
            f"the checkpoint lacks {missing[0]}" + f" and {len(missing) - 1} more" * bool(missing[1:])
        )
    if scales := sorted(key for key in found["unexpected_keys"] if "scale" in key.rpartition(".")[2]):
        raise InputError(f"the checkpoint scales by {scales[0]}, which is not supported")
    return model, computed


def _pack_layer(layer: Any, module: str, tensors: dict[str, Any], reader: Reader, db: str | None) -> None:
    device, dtype, bias = layer.weight.device, layer.weight.dtype, tensors.pop("bias", None)
    weight, order = read_packed(module, tensors, reader, (layer.out_features, layer.in_features))
    if layer.bias is None and bias is not None and bias.any():  # early GPTQ writers gave every layer zeros
        layer.bias = torch.nn.Parameter(bias.to(device, dtype))
    make_quantized(layer, weight.to(device), None if order is None else order.to(device), db)
