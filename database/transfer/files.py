"""Opens an export for reading, however it was saved, and for writing, whole or not at all."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from metasched.errors import InputError, MetaschedError
from metasched.whole_files import written_whole

MAX_LINE_CHARACTERS = 64 << 20
_SQLITE_MAGIC, _GZIP_MAGIC = b"SQLite format 3\0", b"\x1f\x8b"


def file_path(name: str | os.PathLike[str]) -> Path:
    if "://" in (text := os.fspath(name)) or "\0" in text:
        # Not quoted, because it may hold a password.
        raise InputError("an export is a file, not a URL; the database goes after --db")
    return Path(os.path.expanduser(text))


class _Rewound(io.RawIOBase):
    """A stream whose first bytes were read already: a pipe cannot seek."""

    def __init__(self, head: bytes, rest: IO[bytes] | gzip.GzipFile) -> None:
        self._head, self._rest = head, rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # With read1, a gzip file that is cut short gives up all that it has before it fails.
        data = self._head[: len(buffer)] or getattr(self._rest, "read1", self._rest.read)(len(buffer))
        self._head = self._head[len(data) :]
        buffer[: len(data)] = data
        return len(data)


def _encoding(head: bytes) -> str:
    """PowerShell's `>` writes UTF-16."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return {b"{\0": "utf-16-le", b"\0{": "utf-16-be"}.get(head[:2], "utf-8")


def _decoded(source: IO[bytes], name: str) -> IO[str]:
    stream: IO[bytes] | gzip.GzipFile = source
    if (head := stream.read(len(_SQLITE_MAGIC))).startswith(_GZIP_MAGIC):
        stream = gzip.GzipFile(fileobj=io.BufferedReader(_Rewound(head, source)))
        head = stream.read(len(_SQLITE_MAGIC))
    if head == _SQLITE_MAGIC:
        raise InputError(
            f"{name} is a database; write its records with `metasched db export`, and import those"
        )
    return io.TextIOWrapper(io.BufferedReader(_Rewound(head, stream)), _encoding(head), errors="replace")


def numbered_lines(
    source: str | os.PathLike[str] | IO[bytes], name: str
) -> Iterator[tuple[int, str | InputError]]:
    """Those that are not blank. In the place of one that cannot be read comes the reason."""
    number = 0
    try:
        with ExitStack() as files:
            if isinstance(source, str | os.PathLike):
                source = files.enter_context(file_path(source).open("rb"))
            text = _decoded(source, name)
            while line := text.readline(MAX_LINE_CHARACTERS):
                number += 1
                if len(line) == MAX_LINE_CHARACTERS and not line.endswith("\n"):
                    yield number, InputError(f"it is longer than {MAX_LINE_CHARACTERS >> 20} MiB")
                    while line and not line.endswith("\n"):
                        line = text.readline(MAX_LINE_CHARACTERS)
                # Files that were joined have a byte-order mark in the middle, and DOS ends one with Ctrl-Z.
                elif line := line.strip().strip("\ufeff\x1a"):
                    yield number, line
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        if not number:
            raise InputError(f"cannot read {name}: {cause}") from None
        yield number + 1, InputError(f"the file cannot be read from here on ({cause})")


@contextmanager
def new_file(path: Path, overwrite: bool) -> Iterator[IO[str]]:
    """The file appears, compressed if its name ends in `.gz`, only when the block has ended well."""
    try:
        with ExitStack() as files:
            if path.is_dir():
                raise InputError(f"{path} is a folder; name a file in it")
            if path.is_file():
                _check_replaceable(path, overwrite)
            is_pipe = path.exists() and not path.is_file()  # such as /dev/stdout, which cannot be replaced
            binary = files.enter_context(path.open("wb") if is_pipe else written_whole(path, overwrite))
            text = files.enter_context(_text_over(binary, compress=path.suffix.lower() == ".gz"))
            yield text
    except BrokenPipeError:
        raise
    except FileExistsError:
        raise InputError(f"{path} exists; choose another name, or pass --force to replace it") from None
    except OSError as error:
        bad_path = isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError)
        raise (InputError if bad_path else MetaschedError)(
            f"cannot write {path}: {error.strerror}; nothing was changed. Choose another place"
        ) from None


@contextmanager
def _text_over(binary: IO[bytes], compress: bool) -> Iterator[IO[str]]:
    with ExitStack() as layers:
        stream: Any = layers.enter_context(gzip.GzipFile("", "wb", 6, binary)) if compress else binary
        text = io.TextIOWrapper(stream, "utf-8", errors="backslashreplace", newline="")
        try:
            yield text
        finally:
            text.detach()  # flushes, and leaves the file open


def _check_replaceable(path: Path, overwrite: bool) -> None:
    with path.open("rb") as old:
        if old.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC:
            raise InputError(f"{path} is a database, which an export never replaces; choose another name")
    if not overwrite:
        raise FileExistsError(path)
