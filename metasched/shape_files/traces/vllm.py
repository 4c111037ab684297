"""vLLM's tuned configurations. The keys are the values of M, and the file's name holds the rest."""

import re
from collections.abc import Mapping
from typing import Any

from metasched.errors import InputError
from metasched.shape_files.models.layers import ExpertLayer, Format, expert_rows
from metasched.shape_files.rows import RawRows, Reading


def looks_like_vllm(value: Any) -> bool:
    return isinstance(value, dict) and any(
        key.isdecimal() and isinstance(entry, dict) and "BLOCK_SIZE_M" in map(str.upper, entry)
        for key, entry in value.items()
    )


def vllm_rows(configurations: Mapping[str, Any], file_name: str, reading: Reading) -> RawRows:
    sizes = {name: int(size) for name, size in re.findall(r"(?<![A-Za-z])([ENK])=([0-9]{1,9})", file_name)}
    if sizes.keys() not in ({"N", "K"}, {"E", "N"}):
        raise InputError(
            "vLLM keeps the sizes of its tuned configurations in the file's name; "
            "restore that, as in N=1536,K=7168,device_name=...json"
        )
    form, dtype = _format(file_name, reading)
    rows = [int(key) for key in configurations if key.isdecimal()]
    if "E" not in sizes:
        products = [
            {"m": m, "n": sizes["N"], "k": sizes["K"], "layout": "nt"} | form.values(dtype) for m in rows
        ]
    elif reading.hidden_size and reading.top_k:
        if dtype == "int8":
            reading.note("experts with int8 weights take 16-bit activations; bf16 is the default (--dtype)")
            form, dtype = Format(weights="int8"), reading.defaults.get("dtype", "bf16")
        layer = ExpertLayer(
            "experts", reading.hidden_size, sizes["N"], sizes["E"], reading.top_k, format=form
        )
        products = [each for tokens in rows for each in expert_rows(layer, tokens, dtype, reading)]
    else:
        raise InputError(
            "vLLM's configurations of experts omit two of the model's sizes; give --hidden-size and --top-k"
        )
    for m, values in zip(rows, products, strict=True):
        yield f"M = {m}", values.copy


def _format(file_name: str, reading: Reading) -> tuple[Format, Any]:
    """How the weights are stored, and the type of the layer's output."""
    named = re.search(r"dtype=([a-z0-9]+(?:_[a-z0-9]+)?)", file_name)
    block = re.search(r"block_shape=\[([0-9]+), ?([0-9]+)\]", file_name)
    scheme = (named[1] if named else "") + (f" in blocks of {block[1]}x{block[2]}" if block else "")
    if scheme in ("float32", "float16", "bfloat16"):
        return Format(), scheme
    if scheme == "int8_w8a8":
        return Format(), "int8"
    formats = {
        "": Format(),
        "fp8_w8a8": Format(scaling="row" if "per_channel_quant=True" in file_name else "tensor"),
        "fp8_w8a8 in blocks of 128x128": Format(scaling="block"),
        "fp8_w8a16": Format(weights="fp8"),
        "int8_w8a16": Format(weights="int8"),
        "int4_w4a16": Format(weights=reading.defaults.get("weights")),
    }
    if scheme not in formats:
        raise InputError(f"vLLM's dtype {scheme} is not supported")
    if scheme == "int4_w4a16" and not formats[scheme].weights:
        raise InputError(
            "the name does not give the size of int4's groups; add it, as in --weights int4:g128"
        )
    if "dtype" not in reading.defaults:
        reading.note("the name does not say which 16-bit type the model has; bf16 is the default (--dtype)")
    return formats[scheme], reading.defaults.get("dtype", "bf16")
