"""Reads a list of workloads from a table, as editors and spreadsheets save it."""

import codecs
import csv
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from metasched.errors import InputError
from metasched.workload.matmul import Matmul, parse_shape

MAX_FILE_BYTES = 16 << 20
_MAX_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_NUMBERS = ("m", "n", "k", "batch", "lda", "ldb", "ldc", "stride_a", "stride_b", "stride_c")
_COLUMNS = (*_NUMBERS, "dtype", "out_dtype", "layout", "epilogue", "precision", "accumulate", "group")
_COLUMN_ALIASES = {"b": "batch", "batch_size": "batch", "outdtype": "out_dtype"}
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_MARKS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))

Line = tuple[int, str]  # its number and its text


@dataclass(frozen=True)
class ShapeRow:
    workload: Matmul
    group: str


def read_shapes(path: str | os.PathLike[str], **defaults: Any) -> list[ShapeRow]:
    """Columns are found by name, and `defaults` fill in the others. Without a header, one MxNxK a line."""
    lines = [
        (number, line)
        for number, line in _lines(_read_text(Path(path)))
        if line.strip(f' \xa0"\x1a{_DELIMITERS}') and not line.lstrip(' \t"').startswith("#")
    ]
    cells_of, data = _find_reader(lines)
    rows, problems = [], []
    for number, line in data:
        try:
            rows.append(_row(cells_of(line), defaults))
        except (InputError, csv.Error) as error:
            problems.append(f"line {number}: {error}")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(f"{path}, {'; '.join(problems[:3])}{more}")
    if not rows:
        raise InputError(f"{path} holds no workloads; it needs the columns m, n and k, or one MxNxK a line")
    return rows


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a list of shapes")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file; save it as CSV")
    return text


def _lines(text: str) -> Iterator[Line]:
    """A quoted cell may run over several lines."""
    number = 1
    text = re.sub(r"\r\n?", "\n", text)
    for match in re.finditer(
        rf'(?:(?<![^\n{_DELIMITERS}])"(?:[^"]|"")*+"(?![^\n{_DELIMITERS}])|[^\n])*+\n?', text
    ):
        yield number, match[0].replace("\n", " ").rstrip(" ")
        number += match[0].count("\n")


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _column_names(line: str, delimiter: str) -> list[str]:
    names = (re.sub(r"[\s-]+", "_", cell.lower()) for cell in _cells(line[:4096], delimiter))
    return [_COLUMN_ALIASES.get(name, name) for name in names]


def _find_reader(lines: list[Line]) -> tuple[Callable[[str], dict[str, str]], list[Line]]:
    """A function that gives a line's cells by name, and the lines that hold data."""
    for index, (number, header) in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            if {"m", "n", "k"} <= set(names := _column_names(header, delimiter)):
                if twice := [name for name in _COLUMNS if names.count(name) > 1]:
                    raise InputError(f"line {number}: the column {twice[0]} appears twice")
                # Files that were joined repeat their header.
                data = [line for line in lines[index + 1 :] if line[1] != header]
                return partial(_named_cells, names, delimiter), data
    return _bare_shape, lines


def _named_cells(names: list[str], delimiter: str, line: str) -> dict[str, str]:
    cells = _cells(line, delimiter)
    if any(cells[len(names) :]):
        raise InputError(
            f"{len(cells)} cells under {len(names)} columns; quote a cell that holds {delimiter!r}"
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if name in _COLUMNS and cell}


def _bare_shape(line: str) -> dict[str, str]:
    return dict(zip("mnk", map(str, parse_shape(line.partition("#")[0][:100])), strict=True))


def _row(cells: Mapping[str, str], defaults: Mapping[str, Any]) -> ShapeRow:
    if missing := [name for name in "mnk" if name not in cells]:
        raise InputError(f"{missing[0]} is missing")
    values: dict[str, Any] = {
        name: _integer(name, cell) if name in _NUMBERS else cell for name, cell in cells.items()
    }
    if "accumulate" in values:
        values["accumulate"] = _TRUTH.get(values["accumulate"].lower(), values["accumulate"])
    group = values.pop("group", "")
    if group.lower().rstrip(":") in ("total", "sum", "grand total"):
        raise InputError("this looks like a row of totals; remove it, or rename its group")
    return ShapeRow(Matmul(**{**defaults, **values}), group)


def _integer(name: str, cell: str) -> int:
    # 4.096E+03 has every digit, but 1.43E+04 may be what a spreadsheet made of 14336.
    if (match := re.fullmatch(r"([0-9])\.?([0-9]{0,20})[eE]\+?([0-9]{1,2})", cell)) and len(match[2]) >= int(
        match[3]
    ):
        digits, point = match[1] + match[2], int(match[3]) + 1
        if not digits[point:].strip("0"):
            return int(digits[:point])
    # Spreadsheets write 4096.0 and 4,096. Neither 4.096 nor 4.000 is guessed at.
    if not re.fullmatch(r"[+-]?([0-9]{1,20}|[0-9]{1,3}([,_' \xa0\u202f][0-9]{3}){1,6})([.,]0{1,2})?", cell):
        raise InputError(f"{name} must be a whole number such as 4096, not {cell[:40]!r}")
    return int(re.sub(r"[^0-9-]", "", re.sub(r"[.,]0{1,2}$", "", cell)))
