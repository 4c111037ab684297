"""Tells a bundle from a database, and imports SQL and the builders only for a database."""

import os
from typing import TYPE_CHECKING, TypeAlias

from metasched.errors import InputError
from metasched.paths import default_database, is_bundle
from metasched.runtime.bundle import Bundle
from metasched.runtime.source import KernelSource

if TYPE_CHECKING:
    from metasched.database import Database

Db: TypeAlias = "Database | str | os.PathLike[str] | None"


def open_source(db: Db) -> KernelSource:
    location = db or default_database()
    if isinstance(location, str | os.PathLike) and is_bundle(os.fspath(location)):
        return Bundle(location)
    try:
        from metasched.sources.database import DatabaseSource
    except ModuleNotFoundError as error:
        raise InputError(
            f"only bundles can be read without {error.name}; pass one as db= or $METASCHED_DB, "
            "or install metasched with its dependencies"
        ) from error
    return DatabaseSource(location)
