"""Where metasched keeps its files when the user does not say."""

import os
from pathlib import Path


def _user_folder(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / fallback) / "metasched"


def default_database() -> str:
    return os.environ.get("METASCHED_DB") or str(_user_folder("XDG_DATA_HOME", ".local/share") / "tuning.db")


def cache_folder() -> Path:
    return Path(os.environ.get("METASCHED_CACHE") or _user_folder("XDG_CACHE_HOME", ".cache"))
