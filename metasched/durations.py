"""Lengths of time as people type them."""

import math
import re

from metasched.errors import InputError

_UNITS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "min": 60, "h": 3600}
_LONGEST_SECONDS = 7 * 24 * 3600


def parse_seconds(name: str, value: float | str | None) -> float | None:
    """A number of seconds, or text such as `90s`, `3m` or `1h30m`."""
    if value is None:
        return None
    seconds = math.nan
    if isinstance(value, str):
        part = r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+)\s*(ms|min|s|m|h|$)\s*"
        if re.fullmatch(f"(?:{part})+", text := value.strip().lower()):
            seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, text))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise InputError(
            f"{name} must be a positive duration of at most a week, such as 60s or 3m, not {value!r}"
        )
    return seconds
