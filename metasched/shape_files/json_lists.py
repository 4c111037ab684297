"""JSON and JSON Lines: objects with named values, `[m, n, k]`, or `"MxNxK"`."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from metasched.errors import InputError
from metasched.shape_files.rows import UNKNOWN_FORMAT, RawRows, column_name

_GAP = re.compile(r"(?:[\s,\x1a]|#[^\n]*|//[^\n]*)*+")
# A log's line may open with a bracket too, as in [INFO] or [2026-01-01 ...].
_OPENING = re.compile(r"\{|\[(?![A-Za-z]|[0-9]+[-:/])")
# A line that goes on with the value above it, where JSON Lines would start another.
_CONTINUATION = re.compile(r'\s*(?:["}\]]|\{\s*\n)|\n*[ \t]+[^\s{\[]')
_LIST_KEYS = ("workloads", "shapes")


def looks_like_json(text: str) -> bool:
    return bool(_OPENING.match(text, _skip(text, 0)))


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
            start, position = position, text.find("\n", position) + 1 or len(text)
            # In JSON Lines the next line is a fresh start. Inside a longer value nothing is.
            if in_array or _CONTINUATION.match(text, position) or text[start:position].rstrip()[-1] in "[{":
                position, in_array = len(text), False
            cause = "too large"
            if isinstance(error, json.JSONDecodeError):
                place = min(
                    error.pos, len(text[:position].rstrip()) if position == len(text) else position - 1
                )
                line, counted = line + text.count("\n", start, place), place
                cause = f"{error.msg.removesuffix(' at')} at column {place - text.rfind(chr(10), 0, place)}"
            value = InputError(f"not valid JSON ({cause})")
        yield line, value
    if in_array:
        yield line, InputError("the array is not closed; the file may be cut short")


def json_rows(values: list[tuple[int, Any]]) -> RawRows:
    if values and not any(map(_may_hold_workloads, (value for _, value in values))):
        raise InputError(
            f"this JSON has no m, n and k, no list of workloads and no model_type, so {UNKNOWN_FORMAT}"
        )
    for line, value in values:
        listed = [
            value[key] for key in _LIST_KEYS if isinstance(value, dict) and isinstance(value.get(key), list)
        ]
        if not listed:
            yield f"line {line}", partial(_named_values, value)
        for index, item in enumerate(listed[0] if listed else (), 1):
            yield f"entry {index} of the list at line {line}", partial(_named_values, item)


def _may_hold_workloads(value: Any) -> bool:
    keys = {"m", "n", "k", "shape", "inner", "workload", *_LIST_KEYS}
    return not isinstance(value, dict) or not keys.isdisjoint(map(column_name, value))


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
