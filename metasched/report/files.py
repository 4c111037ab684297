"""Writes a report without harm to what is there."""

from pathlib import Path

from metasched.errors import InputError
from metasched.whole_files import written_whole

_SIGNATURE = b'<meta name="generator" content="metasched'


def check_destination(path: Path) -> None:
    """Only an earlier report may be replaced: `-o` and `--db` are easily confused."""
    try:
        if not path.parent.is_dir():
            raise InputError(f"there is no folder {path.parent} to write {path.name} in")
        if path.exists() and not (path.is_file() and _replaceable(path)):
            raise InputError(f"{path} exists and is not a report; choose another name with -o")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another name with -o") from None


def _replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(512)
    return not start or _SIGNATURE in start


def write_page(path: Path, page: str) -> None:
    """A failure leaves the earlier report whole."""
    try:
        with written_whole(path) as file:
            file.write(page.encode())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another name with -o") from None
