"""Finds a model's config, and the file that some quantisers write beside it. No weights are fetched."""

import json
import re
from pathlib import Path
from typing import Any

from metasched.errors import InputError, summary
from metasched.shape_files.models.building import INSTALL
from metasched.shape_files.text import read_text

CONFIG = "config.json"
# The method that each implies.
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.gz)(?<!\.csv|\.tsv|\.txt|\.log)(?<!\.json)(?<!\.jsonl)")


def is_hub_name(path: Path) -> bool:
    """A mistyped path should not be sent to the hub."""
    return bool(_HUB_NAME.fullmatch(str(path))) and not Path(path.parts[0]).exists()


def download_config(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError as error:
        raise InputError(f"there is no file {name}; to read models from the hub, {INSTALL}") from error
    try:
        path = Path(hf_hub_download(name, CONFIG))
        if not quantization_in(_parsed(path)):
            for side_file in _SIDE_FILES:
                try:
                    hf_hub_download(name, side_file)
                except EntryNotFoundError:
                    continue
    except Exception as error:  # the hub's client also lets those of its HTTP library through
        raise InputError(
            f"there is no file {name}, and the Hugging Face hub gave no config for it: {summary(error, 300)}"
        ) from error
    return path


def quantization_in(config: Any) -> Any:
    holders = (config, config.get("text_config"))
    keys = ("quantization_config", "compression_config", "quantization")  # the last is MLX's
    return next(
        (each[key] for each in holders if isinstance(each, dict) for key in keys if each.get(key)), None
    )


def quantization_beside(path: Path) -> Any:
    """Beside `config.json`, or as `x_hf_quant_config.json` beside `x_config.json`."""
    for side_file, method in _SIDE_FILES.items():
        beside = path.with_name(path.name.removesuffix(CONFIG) + side_file)
        if path.name.endswith(CONFIG) and beside.is_file():
            settings = _parsed(beside)
            return {"quant_method": method} | settings.get("quantization", settings)
    return None


def _parsed(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path.name} is not a valid JSON object ({error})") from error
