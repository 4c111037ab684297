"""A file's text and lines, however an editor or a spreadsheet saved it."""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

from metasched.errors import InputError

MAX_FILE_BYTES, MAX_ROWS = 16 << 20, 50_000
_LONGEST_LINE = 100_000
DELIMITERS = ",;\t|"
_MARKS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
# A row may start with a spreadsheet's #DIV/0!, #NAME?, #N/A or #####, and must not vanish as a comment.
_ERROR_CELL = rf'(?:[^\s{DELIMITERS}]*[!?]|N/?[ADV]|#+)[" ]*[{DELIMITERS}].*[0-9]'
_COMMENT = re.compile(rf'[ \t"]*#(?!{_ERROR_CELL})')

Line = tuple[int, str]  # its number and its text
_Row = TypeVar("_Row")


def read_text(path: Path) -> str:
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
    text = re.sub(r"\r\n?", "\n", text).replace("\ufeff", "")
    return re.sub(r"(?m)^```\w*$", "", text)  # the fences of text that was copied from Markdown


def _all_lines(text: str) -> Iterator[Line]:
    """A quoted cell may run over several lines."""
    number = 1
    for match in re.finditer(
        rf'(?:(?<![^\n{DELIMITERS}])"(?:[^"]|"")*+"(?![^\n{DELIMITERS}])|[^\n])*+\n?', text
    ):
        yield number, match[0].replace("\n", " ").rstrip(" ")
        number += match[0].count("\n")


def at_most_max_rows(rows: Iterable[_Row]) -> list[_Row]:
    """Counting is quick, and checking each row's workload is not."""
    if len(found := list(islice(rows, MAX_ROWS + 1))) > MAX_ROWS:
        raise InputError(f"a list of shapes has at most {MAX_ROWS:,} rows; merge equal ones with a count")
    return found


def content_lines(text: str) -> list[Line]:
    """Without blank rows and comments."""
    if max(map(len, text.split("\n"))) > _LONGEST_LINE:
        raise InputError(f"it has a line of over {_LONGEST_LINE:,} characters, and so is no table of shapes")
    return [
        (number, line)
        for number, line in at_most_max_rows(_all_lines(text))
        if line.strip(f' \xa0"\x1a{DELIMITERS}') and not _COMMENT.match(line)
    ]
