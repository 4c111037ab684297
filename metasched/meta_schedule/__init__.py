"""Our database as TVM's MetaSchedule sees it, and MetaSchedule's files as our records."""

from typing import TYPE_CHECKING, Any

from metasched.meta_schedule.folders import FolderImport, import_folder

if TYPE_CHECKING:
    from metasched.meta_schedule.adapter import SQLDatabase

__all__ = ["FolderImport", "SQLDatabase", "import_folder"]


def __getattr__(name: str) -> Any:
    if name != "SQLDatabase":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from metasched.meta_schedule.adapter import SQLDatabase  # it loads TVM

    return SQLDatabase
