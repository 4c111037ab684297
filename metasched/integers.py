"""Integer helpers for tiling and for checking arguments."""

import operator
from typing import Any

from metasched.errors import InputError


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def whole_number(name: str, value: Any, least: int = 1, most: int = 2**63 - 1) -> int:
    """`value` as a plain int, or an InputError that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if number < least:
        raise InputError(f"{name} must be at least {least}, not {number}")
    if number > most:
        raise InputError(f"{name} must be at most {most}, not {number}")
    return number
