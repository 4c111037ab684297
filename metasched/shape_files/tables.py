"""CSV and its relatives, with columns found by name; or one MxNxK a line."""

import csv
from functools import partial

from metasched.errors import InputError
from metasched.shape_files.rows import COLUMNS, RawRows, column_name
from metasched.shape_files.text import DELIMITERS, Line

_MAX_TITLE_LINES = 50


def split_cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise InputError(str(error)) from error


def table_rows(lines: list[Line]) -> RawRows:
    for index, (number, header) in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in DELIMITERS:
            names = [column_name(title) for title in split_cells(header[:4096], delimiter)]
            if {"m", "n", "k"} <= set(names) or "shape" in names:
                if twice := [name for name in COLUMNS if names.count(name) > 1]:
                    raise InputError(f"line {number}: the column {twice[0]} appears twice")
                for place, line in lines[index + 1 :]:
                    if line != header:  # files that were joined repeat their header
                        yield f"line {place}", partial(_named_cells, names, delimiter, line)
                return
    for number, line in lines:
        yield f"line {number}", partial(dict[str, str], shape=line.partition("#")[0].strip(f' "{DELIMITERS}'))


def _named_cells(names: list[str], delimiter: str, line: str) -> dict[str, str]:
    cells = split_cells(line, delimiter)
    if any(cells[len(names) :]):
        raise InputError(
            f"{len(cells)} cells under {len(names)} columns; quote a cell that holds {delimiter!r}"
        )
    return dict(zip(names, cells, strict=False))
