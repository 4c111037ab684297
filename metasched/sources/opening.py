"""Tells a bundle, a server and a database apart, and imports only what each of them needs."""

import os
from typing import TYPE_CHECKING, TypeAlias

from metasched.errors import InputError
from metasched.paths import default_database, is_bundle, is_server
from metasched.runtime.bundle import Bundle
from metasched.runtime.source import KernelSource

if TYPE_CHECKING:
    from metasched.database import Database

Db: TypeAlias = "Database | str | os.PathLike[str] | None"


def open_source(db: Db) -> KernelSource:
    location = db or default_database()
    if is_server(location):
        from metasched.sources.server import ServerSource

        return ServerSource(str(location))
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
