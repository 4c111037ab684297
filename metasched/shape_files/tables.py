"""CSV and its relatives, with columns found by name; or one MxNxK a line."""

from functools import partial
from itertools import islice

from metasched.errors import InputError
from metasched.shape_files.rows import COLUMNS, RawRows, column_name
from metasched.shape_files.text import DELIMITERS, records

_MAX_TITLE_LINES = 50


def table_rows(text: str) -> RawRows:
    for delimiter in DELIMITERS:
        rows = records(text, delimiter)
        for header in islice(rows, _MAX_TITLE_LINES):
            names = [column_name(title) for title in header.cells]
            if {"m", "n", "k"} <= set(names) or "shape" in names:
                if twice := [name for name in COLUMNS if names.count(name) > 1]:
                    raise InputError(f"line {header.line}: the column {twice[0]} appears twice")
                for row in rows:
                    if row.cells != header.cells:  # files that were joined repeat their header
                        yield f"line {row.line}", partial(_named_cells, names, delimiter, row.cells)
                return
    for row in records(text, ","):
        shape = row.text.partition("#")[0].strip(f' "{DELIMITERS}')
        yield f"line {row.line}", partial(dict[str, str], shape=shape)


def _named_cells(names: list[str], delimiter: str, cells: list[str]) -> dict[str, str]:
    if any(cells[len(names) :]):
        raise InputError(
            f"{len(cells)} cells under {len(names)} columns; quote a cell that holds {delimiter!r}"
        )
    return dict(zip(names, cells, strict=False))
