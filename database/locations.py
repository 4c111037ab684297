"""From what the user wrote to a URL, and to a name that holds no password."""

import os
import re
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError

from metasched.errors import NotADatabaseError
from metasched.paths import is_server

IN_MEMORY = (None, "", ":memory:")
_SECRET_PARAMETERS = ("password", "sslpassword")
# A URL that lost a slash or its scheme, or libpq's `host=... password=...`. As a path it would be printed.
_MISTYPED_URL = re.compile(r"^\s*postgres[\w+]*(:|//)|^[^/]*:[^/]*@|(^|[\s?&])password\s*=", re.IGNORECASE)
# With a bare @ in a password, the rest of it would be taken for the host.
_MISPLACED_AT = re.compile(r"@.*@|\?.*=.*@", re.DOTALL)


def database_url(location: str | os.PathLike[str]) -> sa.URL:
    """No error quotes the location, because it may hold a password."""
    text = os.fspath(location)
    if is_server(text):
        raise NotADatabaseError(
            "a server's URL serves only to call or bundle kernels; name a database, or use `tune --server`"
        )
    if "\0" not in text and "://" not in text and not _MISTYPED_URL.search(text):
        path = text if text == ":memory:" else os.path.abspath(os.path.expanduser(text))
        return sa.URL.create("sqlite", database=path)
    if (url := _parsed(text.strip())) is None:
        raise NotADatabaseError(
            "cannot read the database URL; write postgresql://user:password@host:port/name, "
            "with %40 for each other @"
        )
    if (dialect := url.get_backend_name().lower()) in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if dialect != "sqlite":
        raise NotADatabaseError(f"{dialect} databases are not supported; use PostgreSQL or a SQLite file")
    if url.host or url.username or url.password or url.port:
        raise NotADatabaseError("a SQLite URL has no host; write sqlite:///path, or just the path")
    return url.set(drivername="sqlite")


def _parsed(text: str) -> sa.URL | None:
    if "\0" in text or (_MISPLACED_AT.search(text) and not text.startswith("sqlite")):
        return None
    try:
        return sa.make_url(text)
    except (ArgumentError, ValueError):
        return None


def sqlite_file(url: sa.URL) -> Path | None:
    is_file = url.get_backend_name() == "sqlite" and url.database not in IN_MEMORY and "uri" not in url.query
    return Path(str(url.database)) if is_file else None


def url_name(url: sa.URL) -> str:
    if url.get_backend_name() == "sqlite":
        return url.database or ":memory:"
    return url.set(drivername=url.get_backend_name(), query={}).render_as_string(hide_password=True)


def split_secrets(url: sa.URL) -> tuple[sa.URL, dict[str, str]]:
    """SQLAlchemy hides a URL's password when it prints it, but not one among the parameters."""
    found = {name: values[-1] for name, values in url.normalized_query.items() if name in _SECRET_PARAMETERS}
    return url.difference_update_query(found), found
