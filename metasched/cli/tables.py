"""Tables that fit the terminal, and that break no word or number to do so."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

# A table is laid out this many rows at a time, so that a long one prints in flat memory.
_ROWS_MEASURED = 1000
_GAP = 2
_KEY = "workload"  # the column that says what a row is about
_LONG = 16  # characters in a cell that is worth saying only once


class _Column(NamedTuple):
    cells: Sequence[str]  # its title comes first
    numeric: bool

    def least_width(self, limit: int) -> int:
        """A number keeps its unit. Only something like a path is longer than half a terminal."""
        unbroken = (
            self.cells[0].split() + list(self.cells[1:]) if self.numeric else " ".join(self.cells).split()
        )
        return min(max(map(len, unbroken), default=1), limit // 2)


def terminal_width() -> int | None:
    """None for a pipe or a file, where a row stays on one line so that it can be searched."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def table_lines(
    header: Sequence[str], rows: Iterable[Sequence[str]], numeric: set[str], limit: int | None
) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it is a header."""
    rest, widths, titled = iter(rows), [0] * len(header), False
    while (block := list(islice(rest, _ROWS_MEASURED))) or not titled:
        columns = [_Column(cells, cells[0] in numeric) for cells in zip(header, *block, strict=True)]
        widths = [max(width, *map(len, each.cells)) for width, each in zip(widths, columns, strict=True)]
        if limit is None or _total(widths) <= limit:
            yield from islice(_lines(columns, widths), int(titled), None)
        else:
            yield from _fitted(columns, max(limit, 20))
        titled = True


def _total(widths: Sequence[int], gap: int = _GAP) -> int:
    return sum(widths) + gap * (len(widths) - 1)


def _fitted(columns: list[_Column], limit: int) -> Iterator[tuple[str, bool]]:
    """What all rows share goes above them. Then text wraps, and at last the columns form several tables."""
    shared, columns = _without_shared(columns)
    for text in shared:
        yield from ((line, False) for line in textwrap.wrap(text, limit, break_on_hyphens=False))
    key = next((each for each in columns if each.cells[0] == _KEY), columns[0])
    parts = [list[_Column]()]
    for each in columns:
        if len(parts[-1]) > 1 and _total([one.least_width(limit) for one in (*parts[-1], each)], 1) > limit:
            parts.append([key])
        parts[-1].append(each)
    for number, part in enumerate(parts):
        widths = [max(map(len, each.cells)) for each in part]
        least, gap = [each.least_width(limit) for each in part], _GAP if _total(widths) <= limit else 1
        while _total(widths, gap) > limit and widths != least:
            widths[max(range(len(part)), key=lambda index: widths[index] - least[index])] -= 1
        yield from chain([("", False)] * bool(number), _lines(part, widths, gap))


def _without_shared(columns: list[_Column]) -> tuple[list[str], list[_Column]]:
    shared, kept = [], []
    for each in columns:
        title, first, *others = each.cells if len(each.cells) > 1 else (*each.cells, "")
        if title == _KEY and others:
            # Workloads often differ in their sizes alone.
            sizes, _, rests = zip(*(cell.partition(" ") for cell in each.cells[1:]), strict=True)
            if len(set(rests)) == 1 and rests[0]:
                shared.append(f"every {title}: {rests[0]}")
                each = each._replace(cells=(title, *sizes))
        elif title != _KEY and set(others) <= {first} and (len(first) > _LONG or not first):
            shared += [f"{title}: {first}"] * bool(first)
            continue
        kept.append(each)
    return shared, kept or columns


def _lines(columns: Sequence[_Column], widths: Sequence[int], gap: int = _GAP) -> Iterator[tuple[str, bool]]:
    for number, row in enumerate(zip(*(each.cells for each in columns), strict=True)):
        wrapped = (
            [cell] if len(cell) <= width else textwrap.wrap(cell, width, break_on_hyphens=False)
            for cell, width in zip(row, widths, strict=True)
        )
        for pieces in zip_longest(*wrapped, fillvalue=""):
            cells = zip(columns, pieces, widths, strict=True)
            padded = (text.rjust(width) if each.numeric else text.ljust(width) for each, text, width in cells)
            yield (" " * gap).join(padded).rstrip(), number == 0
