"""`load_quantized`: a published checkpoint as a transformers model, packed one layer at a time."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from metasched.errors import InputError
from metasched.torch.quantized.layer import make_quantized
from metasched.torch.quantized.readers import Reader, reader_for
from metasched.torch.searching import lasting_location

# These say how to round activations and cached keys, which we leave in 16 bits.
_OF_ACTIVATIONS = ("input_", "output_", "activation_scale", "k_scale", "v_scale", "q_scale")


def load_quantized(
    folder: str | os.PathLike[str],
    *,
    device: Any = "cpu",
    dtype: Any = None,
    db: str | os.PathLike[str] | None = None,
) -> Any:
    """The transformers model in a GPTQ, AWQ, compressed-tensors, fp8 or NVFP4 checkpoint, in eval mode.

    Quantised layers become `QuantizedLinear`, and the others stay as they are. `dtype` is that of the
    activations and the unquantised weights: by default the checkpoint's. Tuned kernels come from `db`.
    """
    import transformers

    path, location = Path(folder).expanduser(), lasting_location(db)
    reader, files = reader_for(_scheme(path)), _tensor_files(path)
    try:
        config = transformers.AutoConfig.from_pretrained(path, local_files_only=True)
        stock = getattr(transformers, config.architectures[0])
    except (AttributeError, TypeError, ValueError, OSError) as error:
        raise InputError(f"transformers has no model for {path / 'config.json'}: {error}") from error
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)  # or transformers would look for the format's own library

    modules: dict[str, dict[str, Path]] = defaultdict(dict)
    for key, file in files.items():
        module, _, name = key.rpartition(".")
        if not name.startswith(_OF_ACTIVATIONS) or name.endswith(("weight", "bias")):
            modules[module][name] = file
    quantized = [module for module, names in modules.items() if reader.marker & names.keys()]
    if not quantized:
        raise InputError(f"{path} holds no layer with a tensor named {' or '.join(sorted(reader.marker))}")
    model = _unquantized_part(stock, config, dtype or getattr(config, "dtype", None), modules, quantized)
    model.to(device)
    for module in quantized:
        _pack_layer(model.get_submodule(module), module, _read(module, modules[module]), reader, location)
    if (path / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(path)
    model.config.name_or_path = model.name_or_path = str(path)
    return model.eval()


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {file}: {error}") from error


def _scheme(path: Path) -> dict[str, Any]:
    """Early writers kept it in a file of its own."""
    config = _json(path / "config.json")
    for holder in (config, config.get("text_config") or {}):
        if scheme := holder.get("quantization_config"):
            return dict(scheme)
    if (file := path / "quantize_config.json").exists():
        return {"quant_method": "gptq"} | _json(file)
    if (file := path / "hf_quant_config.json").exists():
        return {"quant_method": "modelopt"} | _json(file)
    raise InputError(
        f"{path} has no quantization_config; load it with transformers, then optimize(weights=...)"
    )


def _open(file: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(file, "pt")
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {file}: {error}") from error


def _tensor_files(path: Path) -> dict[str, Path]:
    if (index := path / "model.safetensors.index.json").exists():
        return {key: path / name for key, name in _json(index).get("weight_map", {}).items()}
    files = sorted(path.glob("model.safetensors")) or sorted(path.glob("*.safetensors"))
    if not files:
        raise InputError(f"{path} holds no .safetensors file")
    return {key: file for file in files for key in _open(file).keys()}  # noqa: SIM118  it is no dict


def _read(module: str, names: Mapping[str, Path]) -> dict[str, Any]:
    """A file is opened anew each time, so that its pages leave memory with the tensors."""
    return {name: _open(file).get_tensor(f"{module}.{name}".lstrip(".")) for name, file in names.items()}


def _unquantized_part(
    stock: Any, config: Any, dtype: Any, modules: Mapping[str, Mapping[str, Path]], quantized: list[str]
) -> Any:
    """transformers loads the model, whose quantised layers have been given empty weights."""
    state = {
        f"{module}.{name}".lstrip("."): tensor
        for module in modules.keys() - set(quantized)
        for name, tensor in _read(module, modules[module]).items()
    }

    def build(model: Any, *arguments: Any, **keywords: Any) -> None:
        stock.__init__(model, *arguments, **keywords)
        layers = dict(model.named_modules())
        for module in quantized:
            layer: Any = layers.get(module)
            if type(layer) is not torch.nn.Linear:
                raise InputError(
                    f"{module} is quantised, but is no Linear of {stock.__name__}; "
                    "experts, embeddings and renamed layers are not supported"
                )
            if layer is model.get_output_embeddings() and config.tie_word_embeddings:
                raise InputError(
                    f"{module} is quantised, and tied to the embedding; set tie_word_embeddings false"
                )
            layer.weight = torch.nn.Parameter(layer.weight.new_empty(0, 0))
            state[f"{module}.weight"] = torch.empty(0, 0, device="cpu")  # the model is built on meta
            if layer.bias is not None and "bias" in modules[module]:
                state[f"{module}.bias"] = _read(module, {"bias": modules[module]["bias"]})["bias"]

    hollow: Any = type(stock.__name__, (stock,), {"__init__": build, "__module__": stock.__module__})
    model, found = hollow.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype or torch.float16, output_loading_info=True
    )
    model.__class__ = stock
    if missing := sorted(found["missing_keys"]):
        raise InputError(
            f"the checkpoint lacks {missing[0]}" + f" and {len(missing) - 1} more" * bool(missing[1:])
        )
    if scales := sorted(key for key in found["unexpected_keys"] if "scale" in key.rpartition(".")[2]):
        raise InputError(f"the checkpoint scales by {scales[0]}, which is not supported")
    return model


def _pack_layer(layer: Any, module: str, tensors: dict[str, Any], reader: Reader, db: str | None) -> None:
    device, dtype, bias = layer.weight.device, layer.weight.dtype, tensors.pop("bias", None)
    try:
        weight, order = reader.read(tensors)
        if tensors:
            raise InputError(f"its tensor {min(tensors)} is not supported")
        if weight.shape != (wanted := (layer.out_features, layer.in_features)):
            raise InputError(f"its weight is {list(weight.shape)}, and the model's is {list(wanted)}")
    except KeyError as error:
        raise InputError(f"the checkpoint lacks {module}.{error.args[0]}") from error
    except (InputError, RuntimeError, IndexError) as error:  # PyTorch's, on tensors that do not go together
        raise InputError(f"{module}: {error}") from error
    if layer.bias is None and bias is not None and bias.any():  # early GPTQ writers gave every layer zeros
        layer.bias = torch.nn.Parameter(bias.to(device, dtype))
    make_quantized(layer, weight.to(device), None if order is None else order.to(device), db)
