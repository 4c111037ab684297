"""The records of all searches, in SQL."""

from metasched.database.failures import DatabaseUnavailableError
from metasched.database.pruning import Pruned
from metasched.database.store import Database
from metasched.database.transfer.exporting import Exported
from metasched.database.transfer.importing import Imported

__all__ = ["Database", "DatabaseUnavailableError", "Exported", "Imported", "Pruned"]
