"""Files that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


@contextmanager
def written_whole(path: Path, overwrite: bool = True) -> Iterator[IO[bytes]]:
    """What the block writes takes the place and the mode of `path`, or of what it links to, at the end.

    Without `overwrite`, a name that was taken meanwhile raises `FileExistsError`.
    """
    real = Path(os.path.realpath(path))
    partial = real.with_name(f".metasched-{secrets.token_hex(6)}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(real, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            # Unlike a rename, a link fails if the name is taken. Some file systems have none.
            with suppress(OSError):
                os.link(partial, real)
                return
            if real.exists():
                raise FileExistsError(path)
        partial.replace(real)
    finally:
        partial.unlink(missing_ok=True)
