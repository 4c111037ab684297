"""Tables, JSON and units."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def print_json(objects: Iterable[Mapping[str, Any]]) -> None:
    print(json.dumps(list(objects), indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Iterable[str] = ()) -> None:
    """Never wraps or cuts a cell, so that the output can be searched and piped."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    right = set(numeric)
    for number, line in enumerate(lines):
        cells = zip(header, line, widths, strict=True)
        text = "  ".join(
            cell.rjust(width) if name in right else cell.ljust(width) for name, cell, width in cells
        )
        print(f"\033[1m{text.rstrip()}\033[0m" if number == 0 and sys.stdout.isatty() else text.rstrip())


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = next(
        pair for pair in ((1, "s"), (1e3, "ms"), (1e6, "us")) if seconds * pair[0] >= 1 or pair[1] == "us"
    )
    return f"{seconds * scale:.4g} {unit}"


def number(value: float | None, form: str = ".4g", suffix: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{suffix}"


def ratio(value: float | None) -> str:
    return number(value, ".2f", "x")


def decisions_text(decisions: Mapping[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in decisions.items())
