"""The records of all searches, in SQL."""

from metasched.database.store import Database

__all__ = ["Database"]
