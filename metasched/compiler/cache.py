"""Compiled kernels on disk. The cache is only a convenience: whatever is missing or damaged is rebuilt."""

import functools
import hashlib
import os
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

from metasched.paths import cache_folder
from metasched.records import Decisions, digest
from metasched.runtime.artifact import Artifact
from metasched.target import Target
from metasched.version import tool_versions
from metasched.workload import Workload

MAX_CACHE_BYTES = 1 << 30


@functools.cache
def _generator_fingerprint() -> str:
    """Changes with any of our code that shapes a kernel."""
    package, fingerprint = Path(__file__).parent.parent, hashlib.sha256()
    for pattern in ("workload/*.py", "spaces/**/*.py", "compiler/*.py", "runtime/artifact.py"):
        for path in sorted(package.glob(pattern)):
            fingerprint.update(path.read_bytes())
    return fingerprint.hexdigest()


def kernel_cache_key(workload: Workload, target: Target, space: str, decisions: Decisions) -> str:
    kernel = [workload.describe(), target.describe(), space, dict(decisions)]
    return digest([*kernel, tool_versions(), _generator_fingerprint()])


class DiskCache:
    def __init__(self) -> None:
        self.folder = cache_folder() / "kernels"

    def get(self, key: str) -> Artifact | None:
        path = self.folder / key
        try:
            artifact = Artifact.from_bytes(zlib.decompress(path.read_bytes()))
        except (OSError, ValueError, zlib.error):
            return None
        with suppress(OSError):
            path.touch()  # `trim` drops the least recently used
        return artifact

    def put(self, key: str, artifact: Artifact) -> None:
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Renamed into place, so that no reader sees half a file.
            descriptor, partial = tempfile.mkstemp(dir=self.folder, prefix="partial-")
            try:
                with open(descriptor, "wb") as file:
                    file.write(zlib.compress(artifact.to_bytes(), 1))
                os.replace(partial, self.folder / key)
            finally:
                Path(partial).unlink(missing_ok=True)

    def trim(self, most_bytes: int = MAX_CACHE_BYTES) -> None:
        with suppress(OSError):
            files = sorted(
                ((path.stat(), path) for path in self.folder.iterdir()), key=lambda f: -f[0].st_mtime
            )
            for status, path in files:
                most_bytes -= status.st_size
                if most_bytes < 0:
                    path.unlink(missing_ok=True)
