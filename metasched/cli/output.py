"""Tables, JSON and units."""

import json
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from metasched.cli.tables import table_lines, terminal_width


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
    cells = ([printable(cell) for cell in row] for row in rows)
    for line, is_header in table_lines(header, cells, set(numeric), terminal_width()):
        print(f"\033[1m{line}\033[0m" if is_header and sys.stdout.isatty() else line)


def print_text(text: str, indent: int = 2) -> None:
    """On a terminal it wraps between words."""
    width = terminal_width()
    for line in text.split("\n"):
        wrapped = width and textwrap.fill(
            line, width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
        )
        print(wrapped or line)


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
