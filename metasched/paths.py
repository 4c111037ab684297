"""Where metasched keeps its files when the user does not say."""

import os
from contextlib import suppress
from pathlib import Path

from metasched.errors import InputError


def _user_path(setting: str, base: str, fallback: str, name: str) -> str:
    if given := os.environ.get(setting):
        return given
    try:
        return str(Path(os.environ.get(base) or Path.home() / fallback, "metasched", name))
    except RuntimeError as error:
        raise InputError(f"this user has no home folder; set {setting}") from error


def default_database() -> str:
    return _user_path("METASCHED_DB", "XDG_DATA_HOME", ".local/share", "tuning.db")


def cache_folder() -> Path:
    return Path(_user_path("METASCHED_CACHE", "XDG_CACHE_HOME", ".cache", ""))


def is_server(location: object) -> bool:
    return isinstance(location, str) and location.strip().lower().startswith(("http://", "https://"))


def is_bundle(location: str | os.PathLike[str], by_name: bool = True) -> bool:
    """By its first bytes. `by_name` also takes a missing or damaged file for one, if it is named as one."""
    path = os.path.expanduser(location)
    start = b""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                start = file.read(6)
    return start.startswith(b"PK") or (by_name and start != b"SQLite" and path.lower().endswith(".zip"))
