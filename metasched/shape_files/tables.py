"""CSV and its relatives, with columns found by name; or one MxNxK a line."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

from metasched.errors import InputError
from metasched.shape_files.rows import UNKNOWN_FORMAT, RawRows, column_name, columns_of
from metasched.shape_files.text import DELIMITERS, Record, records
from metasched.shape_files.traces import cutlass, hipblaslt

_MAX_TITLE_LINES = 50
_OF_EXPERTS = ("tokens", "hidden", "inner", "experts", "top_k")
_Reader = Callable[[Mapping[str, str]], dict[str, Any]]


def table_rows(text: str) -> RawRows:
    # A profiler prints any number of lines before its table.
    title_lines = None if re.search("OperationKind|grouped_gemm", text) else _MAX_TITLE_LINES
    for delimiter in DELIMITERS:
        rows = records(text, delimiter)
        for header in islice(rows, title_lines):
            for tool in (hipblaslt, cutlass):
                if set(titles := _tools_titles(header)) >= tool.HEADER:
                    return _tools_rows(titles, rows, tool.named_values)
            names = [column_name(title) for title in header.cells]
            of_products = {"m", "n", "k"} <= set(names) or "shape" in names
            if of_products or set(_OF_EXPERTS) <= set(names):
                if twice := [
                    name for name in columns_of(dict.fromkeys(names, True)) if names.count(name) > 1
                ]:
                    raise InputError(f"line {header.line}: the column {twice[0]} appears twice")
                return (
                    (f"line {row.line}", partial(_named_cells, names, delimiter, row.cells))
                    for row in rows
                    if row.cells != header.cells  # files that were joined repeat their header
                )
    return _bare_shapes(text)


def _named_cells(names: list[str], delimiter: str, cells: list[str]) -> dict[str, str]:
    if any(cells[len(names) :]):
        raise InputError(
            f"{len(cells)} cells under {len(names)} columns; quote a cell that holds {delimiter!r}"
        )
    return dict(zip(names, cells, strict=False))


def _bare_shapes(text: str) -> RawRows:
    first = list(islice(records(text, ","), _MAX_TITLE_LINES))
    if first and not any(re.match(r'[ "]*[-+.\d]+(\s*[xX×*,]\s*[-+.\d]+){2}', row.text) for row in first):
        raise InputError(
            f"line {first[0].line}: cannot read the shape {first[0].text[:40]!r}, "
            f"and no header names m, n and k, so {UNKNOWN_FORMAT}"
        )
    for row in records(text, ","):
        shape = row.text.partition("#")[0].strip(f' "{DELIMITERS}')
        yield f"line {row.line}", partial(dict[str, str], shape=shape)


def _tools_titles(header: Record) -> list[str]:
    """hipblaslt-bench puts a solution's number, as `[0]:`, before the first."""
    titles = (re.sub(r"^\[[0-9]+\]:?", "", title).lower().replace(" ", "_") for title in header.cells)
    return [re.sub("^(trans|scale|amax|operation)_", r"\1", title) for title in titles]


def _tools_rows(titles: list[str], rows: Iterator[Record], read: _Reader) -> RawRows:
    """A benchmark has a row for each kernel that it tried, so equal products count once."""
    seen: set[str] = set()
    for row in rows:
        if {"m", "n", "k"} <= set(again := _tools_titles(row)):
            titles = again
        # Short lines are the tool's remarks, unless they start as a row does.
        elif sum(map(bool, row.cells)) > 4 or re.fullmatch("[NT]|[0-9]+", row.cells[0]):
            values = partial(_tools_values, titles, row.cells, read)
            try:
                key = repr(values())
            except InputError as error:
                key = str(error)
            if key not in seen:
                seen.add(key)
                yield f"line {row.line}", values


def _tools_values(titles: list[str], cells: list[str], read: _Reader) -> dict[str, Any]:
    named = dict(zip(titles, cells, strict=False))
    # The last columns are results, which a kernel that failed does not have.
    needed = ("bias_vector", "activation_type", "compute_type", "batch_count", "beta")
    if missing := [name for name in needed if name in titles and name not in named]:
        raise InputError(f"the row ends before its {missing[0]}; it may be cut short")
    try:
        return read(named)
    except KeyError as error:
        raise InputError(f"the column {error.args[0]} is missing") from error
