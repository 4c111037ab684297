"""Shapes as people type them."""

import re
from typing import Any

from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.workload.matmul import MAX_EXTENT


def parse_shape(text: str) -> tuple[int, int, int]:
    """M, N and K from `4096x4096x4096`; `X`, `×`, `*` and commas separate them as well."""
    parts = re.split(r"\s*[xX×*,]\s*", text.strip())
    if len(parts) != 3 or not all(re.fullmatch(r"[+-]?[0-9]{1,30}", part) for part in parts):
        raise InputError(f"cannot read the shape {text!r}; write three whole numbers, as in 512x1024x256")
    m, n, k = (
        whole_number(name, int(part), most=MAX_EXTENT) for name, part in zip("mnk", parts, strict=True)
    )
    return m, n, k


def parse_sizes(text: str) -> dict[str, Any]:
    """Arguments of `Matmul` from a shape whose M may be a range, as in `1..4096x4096x4096`."""
    ranged = re.fullmatch(r"\s*([0-9]{1,30})\s*\.\.(.*)", text)
    sizes = dict(zip("mnk", parse_shape(ranged[2] if ranged else text), strict=True))
    return sizes | ({"min_m": int(ranged[1])} if ranged else {})
