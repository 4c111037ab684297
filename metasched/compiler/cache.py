"""Compiled kernels on disk. The cache is only a convenience: whatever is missing or damaged is rebuilt."""

import functools
import hashlib
import os
import re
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
_KEY = re.compile("[0-9a-f]{64}")
# No builder imports these packages, which a test checks. Every other source file counts, wherever it moves.
SHAPE_NO_KERNEL = frozenset(
    {
        "cli",
        "cluster",
        "database",
        "dispatch",
        "report",
        "service",
        "sources",
        "strategies",
        "torch",
        "tuning",
    }
)
_SOURCE_SUFFIXES = (".py", ".c", ".cu", ".cuh", ".h")
_TVM = ("apache-tvm", "apache-tvm-ffi")
_COMPILERS = {"cpu": _TVM, "cuda": (*_TVM, "nvidia-cuda-nvrtc")}


def generator_sources(package: Path) -> list[Path]:
    """The files that may shape a kernel."""
    parts = [part for part in package.iterdir() if part.name not in SHAPE_NO_KERNEL]
    files = [*parts, *(path for part in parts if part.is_dir() for path in part.rglob("*"))]
    return sorted(path for path in files if path.suffix in _SOURCE_SUFFIXES and path.is_file())


@functools.cache
def generator_fingerprint(package: Path = Path(__file__).parents[1]) -> str:
    """Changes with any of our code that shapes a kernel."""
    return digest(
        {
            path.relative_to(package).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
            for path in generator_sources(package)
        }
    )


def kernel_cache_key(workload: Workload, target: Target, space: str, decisions: Decisions) -> str:
    kernel = [workload.describe(), target.describe(), space, dict(decisions)]
    compilers = [tool_versions().get(name) for name in _COMPILERS[target.kind]]
    return digest([*kernel, compilers, generator_fingerprint()])


class DiskCache:
    """An entry is written in place: half of one fails its checksum, so a kill leaves nothing to clean up."""

    def __init__(self) -> None:
        self.folder = cache_folder() / "kernels"

    def get(self, key: str) -> Artifact | None:
        path = self.folder / key
        try:
            if not path.is_file():
                return None
            owner, _, content = zlib.decompress(path.read_bytes()).partition(b"\n")
            artifact = Artifact.from_bytes(content) if owner == key.encode() else None
        except (OSError, ValueError, zlib.error):
            return None
        with suppress(OSError):
            os.utime(path)  # `trim` drops the least recently used
        return artifact

    def put(self, key: str, artifact: Artifact) -> None:
        path, content = self.folder / key, zlib.compress(key.encode() + b"\n" + artifact.to_bytes(), 1)
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # so that a link is replaced, and not written through
            try:
                with path.open("xb") as file:
                    file.write(content)
            except FileExistsError:
                pass  # another process is writing the same kernel
            except OSError:
                path.unlink()  # the disk is full

    def trim(self, most_bytes: int = MAX_CACHE_BYTES) -> None:
        """Files that are not named as entries are not ours."""
        entries = []
        with suppress(OSError):
            for path in self.folder.iterdir():
                if _KEY.fullmatch(path.name):
                    with suppress(OSError):
                        entries.append((path.lstat(), path))
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            most_bytes -= status.st_size
            if most_bytes < 0:
                with suppress(OSError):
                    path.unlink()
