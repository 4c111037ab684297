"""A file's text and records, however an editor or a spreadsheet saved it."""

import codecs
import csv
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from metasched.errors import InputError

MAX_FILE_BYTES, MAX_ROWS = 16 << 20, 50_000
MAX_TRACE_BYTES = 1 << 30  # a trace repeats a few products many times
_LONGEST_LINE = 100_000
DELIMITERS = ",;\t|"
_MARKS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
# A row may start with a spreadsheet's #DIV/0!, #NAME?, #N/A or #####, and must not vanish as a comment.
_ERROR_CELL = rf'(?:[^\s{DELIMITERS}]*[!?]|N/?[ADV]|#+)[" ]*[{DELIMITERS}].*[0-9]'
_COMMENT = re.compile(rf'[ \t"]*#(?!{_ERROR_CELL})')

_Row = TypeVar("_Row")


class Record(NamedTuple):
    line: int  # where it starts
    text: str
    cells: list[str]


def read_text(path: Path, long_if_it_has: Iterable[str] = ()) -> str:
    """`long_if_it_has` are the marks of traces, which may be far longer than lists."""
    limit, what = MAX_FILE_BYTES, "a list of shapes"
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            data = file.read(limit + 1)
            if len(data) > limit and any(mark.encode() in data for mark in long_if_it_has):
                limit, what = MAX_TRACE_BYTES, "a trace"
                data += file.read(limit + 1 - len(data))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if len(data) > limit:
        raise InputError(f"{path} is larger than {limit >> 20} MiB, the limit for {what}")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file; save it as CSV")
    text = re.sub(r"\r\n?", "\n", text).replace("\ufeff", "")
    return re.sub(r"(?m)^```\w*$", "", text)  # the fences of text that was copied from Markdown


def at_most_max_rows(rows: Iterable[_Row]) -> list[_Row]:
    """Counting is quick, and checking each row's workload is not."""
    if len(found := list(islice(rows, MAX_ROWS + 1))) > MAX_ROWS:
        raise InputError(f"a list of shapes has at most {MAX_ROWS:,} rows; merge equal ones with a count")
    return found


def records(text: str, delimiter: str) -> Iterator[Record]:
    """Without blank rows and comments. A quoted cell may run over several lines."""
    lines, end = text.split("\n"), 0
    if max(map(len, lines)) > _LONGEST_LINE:
        raise InputError(f"it has a line of over {_LONGEST_LINE:,} characters, and so is no table of shapes")
    while (start := end) < len(lines):
        rest = (lines[index] + "\n" for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells, end = next(reader), start + reader.line_num
        except csv.Error:  # a stray quote must not swallow the rows below it
            cells, end = next(csv.reader([lines[start]], delimiter=delimiter, skipinitialspace=True)), end + 1
        whole = " ".join(lines[start:end]).rstrip(" ")
        if whole.strip(f' \xa0"\x1a{DELIMITERS}') and not _COMMENT.match(whole):
            yield Record(start + 1, whole, [cell.replace("\n", " ").strip() for cell in cells])
