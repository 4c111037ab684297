"""JSON and JSON Lines: objects with named values, `[m, n, k]`, or `"MxNxK"`."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from metasched.errors import InputError
from metasched.shape_files.rows import RawRows, column_name

_GAP = re.compile(r"(?:[\s,\x1a]|#[^\n]*|//[^\n]*)*+")
_LIST_KEYS = ("workloads", "shapes")


def looks_like_json(text: str) -> bool:
    return text.startswith(("{", "["), _skip(text, 0))


def _skip(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Each value with its line, or an InputError in its place. One array around them all is opened."""
    decoder, position = json.JSONDecoder(), _skip(text, 0)
    in_array = text.startswith("[", position) and text.startswith(
        ("{", "[", '"', "]"), _skip(text, position + 1)
    )
    position, line, counted = position + in_array, 1, 0
    while (position := _skip(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if in_array and text[position] == "]":
            in_array, position = False, position + 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            value = InputError(f"not valid JSON ({getattr(error, 'msg', 'too large')})")
            # In JSON Lines the next line is a fresh start; inside an array nothing is.
            position, in_array = len(text) if in_array else text.find("\n", position) + 1 or len(text), False
        yield line, value
    if in_array:
        yield line, InputError("the array is not closed; the file may be cut short")


def json_rows(values: list[tuple[int, Any]]) -> RawRows:
    for line, value in values:
        listed = [
            value[key] for key in _LIST_KEYS if isinstance(value, dict) and isinstance(value.get(key), list)
        ]
        if not listed:
            yield f"line {line}", partial(_named_values, value)
        for index, item in enumerate(listed[0] if listed else (), 1):
            yield f"entry {index} of the list at line {line}", partial(_named_values, item)


def _named_values(value: Any) -> dict[str, Any]:
    if isinstance(value, InputError):
        raise value
    if isinstance(value, str):
        return {"shape": value}
    if isinstance(value, list) and len(value) == 3:
        return dict(zip("mnk", value, strict=True))
    if not isinstance(value, dict):
        raise InputError("a workload is an object with m, n and k")
    nested = value.get("workload")  # as our own --json prints it
    return {
        column_name(key): item
        for key, item in (value | nested if isinstance(nested, dict) else value).items()
    }
