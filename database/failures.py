"""Turns a driver's exception into an error with a cause and a remedy."""

import re
import sqlite3

from metasched.errors import DatabaseError


class DatabaseUnavailableError(DatabaseError):
    """The server is out of reach or gave up on the transaction, so the same call may succeed later.

    If a commit raised it, the transaction may have been committed all the same.
    """


RESTORE = "restore it from a backup or an export, or choose another database"
_FULL = "free some space, then run the same command again"
_READ_ONLY = "it is read-only; get write access to it, or write to a copy"
# By SQLite's primary result code.
_SQLITE_REMEDIES = {
    sqlite3.SQLITE_FULL: _FULL,
    sqlite3.SQLITE_IOERR: "check that its disk is neither full nor faulty, then run the same command again",
    sqlite3.SQLITE_READONLY: "it or its folder is read-only; get write access, or write to a copy",
    sqlite3.SQLITE_CANTOPEN: "check the permissions of the file and its folder, and the space on its disk",
    sqlite3.SQLITE_CORRUPT: f"it is damaged; {RESTORE}",
    sqlite3.SQLITE_NOTADB: "choose another path",
    sqlite3.SQLITE_BUSY: "another program has held it for too long; try again when that has ended",
}
_POSTGRES_REMEDIES = {
    "53100": _FULL,
    "25006": _READ_ONLY,
    "42501": "ask its owner to grant this user access",
    "XX001": f"it is damaged; {RESTORE}",
    "XX002": "an index is damaged; run REINDEX on it",
}
# SQLSTATEs: a broken connection, a conflict between transactions, no free connection, a shutdown.
_PASSING = ("08", "40", "53300", "57P01", "57P02", "57P03")


def explained(error: BaseException, action: str, secrets: list[str]) -> DatabaseError:
    """`action` is what failed, as in `read tuning.db`."""
    # After the first line come hints, and the statement.
    cause = " ".join(str(error).strip().partition("\n")[0].split())
    for secret in secrets:
        cause = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", cause)
    text = f"cannot {action}: {cause[:300]}"
    if isinstance(error, sqlite3.Error):
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
        remedy = _SQLITE_REMEDIES.get(code, f"it may be damaged; {RESTORE}")
        return DatabaseError(f"{text}; {remedy}")

    import psycopg

    state = getattr(error, "sqlstate", None) or ""
    if state.startswith(_PASSING) or (not state and isinstance(error, psycopg.OperationalError)):
        return DatabaseUnavailableError(f"{text}; check that the server is up, and the URL and password")
    return DatabaseError(f"{text}; {_POSTGRES_REMEDIES[state]}" if state in _POSTGRES_REMEDIES else text)
