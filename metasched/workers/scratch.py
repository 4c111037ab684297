"""A worker's temporary folder. Whoever is left removes it: the parent, the worker or a later run."""

import fcntl
import os
import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from metasched.errors import MachineError

_PREFIX = "metasched-worker-"
_LEAST_FREE_BYTES = 2 << 20  # about what the files of a large CPU kernel take


def new_name() -> str:
    """The worker creates it, so that no folder exists before somebody watches the parent."""
    return os.path.join(tempfile.gettempdir(), _PREFIX + secrets.token_hex(8))


def occupy(folder: str) -> None:
    """Creates the folder, and locks it for as long as this process lives."""
    while True:
        os.mkdir(folder, 0o700)
        with suppress(FileNotFoundError):  # a sweep can take it before it is locked
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            with suppress(OSError):  # where nothing can be locked, nothing is swept either
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.path.isdir(folder):
                break
            os.close(descriptor)
    tempfile.tempdir = folder


def check_space(failure: Exception) -> None:
    """A failure on a full disk is no kernel's fault."""
    folder = tempfile.gettempdir()
    with suppress(OSError):
        if (disk := shutil.disk_usage(folder)).total and disk.free < _LEAST_FREE_BYTES:
            raise MachineError(f"no space is left in {folder}; free some, or set TMPDIR") from failure


def remove(folder: str | Path) -> None:
    # A compiler that is just being killed can still add a file.
    for _ in range(5):
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            return


def sweep() -> None:
    """Removes the folders of workers that were killed together with their parent."""
    for folder in Path(tempfile.gettempdir()).glob(_PREFIX + "[0-9a-f]" * 16):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(descriptor).st_uid == os.getuid():
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove(folder)
            finally:
                os.close(descriptor)
