"""Tables, JSON and units."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

# A table's columns are as wide as these first rows need, so that a long one prints in flat memory.
_ROWS_MEASURED = 1000


def print_json(objects: Iterable[Mapping[str, Any]]) -> None:
    """One array, printed as its objects come."""
    before = "["
    for each in objects:
        print(before, json.dumps(each, indent=2).replace("\n", "\n  "), sep="\n  ", end="")
        before = ","
    print("[]" if before == "[" else "\n]")


def printable(value: object) -> str:
    """Stored text may hold line breaks, or a terminal's escape codes."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Iterable[str] = ()) -> None:
    """Never wraps or cuts a cell, so that the output can be searched and piped."""
    lines = ([printable(cell) for cell in row] for row in chain([header], rows))
    first = list(islice(lines, _ROWS_MEASURED))
    widths = [max(map(len, column)) for column in zip(*first, strict=True)]
    right = set(numeric)
    for number, line in enumerate(chain(first, lines)):
        widths = list(map(max, widths, map(len, line)))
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
