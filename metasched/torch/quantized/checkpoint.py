"""A checkpoint's files, and one layer's tensors as a packed weight."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from metasched.errors import InputError
from metasched.torch.quantized.readers import Reader
from metasched.torch.quantized.readers.common import Layer

Files = Mapping[str, Path]  # of a module's tensors, by their names within it


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {file}: {error}") from error


def scheme_of(path: Path) -> dict[str, Any]:
    """Early writers kept it in a file of its own."""
    config = read_json(path / "config.json")
    for holder in (config, config.get("text_config") or {}):
        if scheme := holder.get("quantization_config"):
            return dict(scheme)
    if (file := path / "quantize_config.json").exists():
        return {"quant_method": "gptq"} | read_json(file)
    if (file := path / "hf_quant_config.json").exists():
        return {"quant_method": "modelopt"} | read_json(file)
    raise InputError(
        f"{path} has no quantization_config; load it with transformers, then optimize(weights=...)"
    )


def _open(file: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(file, "pt")
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {file}: {error}") from error


def tensor_files(path: Path) -> dict[str, Path]:
    if (index := path / "model.safetensors.index.json").exists():
        return {key: path / name for key, name in read_json(index).get("weight_map", {}).items()}
    files = sorted(path.glob("model.safetensors")) or sorted(path.glob("*.safetensors"))
    if not files:
        raise InputError(f"{path} holds no .safetensors file")
    return {key: file for file in files for key in _open(file).keys()}  # noqa: SIM118  it is no dict


def read_tensors(module: str, names: Files, index: int | None = None) -> dict[str, Any]:
    """With `index`, one of each tensor's stack.

    A file is opened anew each time, so that its pages leave memory with the tensors.
    """
    files, found = {file: _open(file) for file in set(names.values())}, {}
    for name, file in names.items():
        key = f"{module}.{name}".lstrip(".")
        if index is None:
            found[name] = files[file].get_tensor(key)
        elif index < (stack := files[file].get_slice(key)).get_shape()[0]:
            found[name] = stack[index]
        else:
            raise InputError(f"{key} holds {stack.get_shape()[0]} experts, and the model has more")
    return found


def read_packed(module: str, tensors: dict[str, Any], reader: Reader, shape: tuple[int, int]) -> Layer:
    try:
        weight, order = reader.read(tensors)
        if tensors:
            raise InputError(f"its tensor {min(tensors)} is not supported")
        if weight.shape != shape:
            raise InputError(f"its weight is {list(weight.shape)}, and the model's is {list(shape)}")
    except KeyError as error:
        raise InputError(f"the checkpoint lacks {module}.{error.args[0]}") from error
    except (InputError, RuntimeError, IndexError) as error:  # PyTorch's, on tensors that do not go together
        raise InputError(f"{module}: {error}") from error
    return weight, order
