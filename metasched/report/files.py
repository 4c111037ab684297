"""Writes a report without harm to what is there."""

import os
import secrets
from pathlib import Path

from metasched.errors import InputError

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
    """Renamed into place, so that a failure leaves the earlier report whole."""
    destination = Path(os.path.realpath(path))
    partial = destination.with_name(f".report-{secrets.token_hex(4)}.partial")
    try:
        try:
            partial.write_text(page, encoding="utf-8")
            if destination.exists():
                partial.chmod(destination.stat().st_mode)
            partial.replace(destination)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another name with -o") from None
