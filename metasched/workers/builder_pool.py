"""Long-lived builder processes behind the disk cache."""

import queue
from collections.abc import Iterable
from concurrent import futures
from concurrent.futures import Future
from typing import TYPE_CHECKING, Protocol, Self

from metasched.blame import blames_machine
from metasched.compiler.cache import DiskCache, kernel_cache_key
from metasched.errors import BuildError, MetaschedError, ToolchainError, TuningError
from metasched.records import Decisions, Record
from metasched.runtime.artifact import Artifact
from metasched.target import Target
from metasched.workers.worker import Worker, again_if_killed
from metasched.workload import Workload

if TYPE_CHECKING:
    from metasched.spaces import Space

BUILD_TIMEOUT_SECONDS = 120.0
# A builder multiplies nothing, and BLAS would start a thread for every core in each of them.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}


class Builders(Protocol):
    @property
    def size(self) -> int:
        """How many builds can run at once."""

    def warm_up(self, count: int) -> None: ...

    def submit(
        self, workload: Workload, target: Target, space: "str | Space", decisions: Decisions
    ) -> Future[Artifact]:
        """The future raises `MachineError` if the machine is at fault, and otherwise `BuildError`."""


class BuilderPool:
    def __init__(self, size: int, timeout: float = BUILD_TIMEOUT_SECONDS) -> None:
        self.size, self._timeout, self._cache = size, timeout, DiskCache()
        self._workers = [
            Worker("metasched.compiler.builder:Builder", environment=_ENVIRONMENT) for _ in range(size)
        ]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in reversed(self._workers):
            self._idle.put(worker)
        self._threads: futures.Executor | None = None

    def warm_up(self, count: int) -> None:
        for worker in self._workers[:count]:
            worker.start()

    def submit(
        self, workload: Workload, target: Target, space: "str | Space", decisions: Decisions
    ) -> Future[Artifact]:
        # Python refuses even to import executors once the main thread has returned, and `build` needs none.
        self._threads = self._threads or futures.ThreadPoolExecutor(self.size, "metasched-build")
        return self._threads.submit(self.build, workload, target, space, decisions)

    def build(
        self, workload: Workload, target: Target, space: "str | Space", decisions: Decisions
    ) -> Artifact:
        # The key covers the code of our own spaces only, so a user's space is never cached.
        key = kernel_cache_key(workload, target, space, decisions) if isinstance(space, str) else None
        if key and (cached := self._cache.get(key)):
            return cached
        worker = self._idle.get()
        try:
            artifact: Artifact = again_if_killed(
                lambda: worker.call("build", workload, target, space, decisions, timeout=self._timeout)
            )
        except TuningError:
            raise
        except MetaschedError as error:
            if blames_machine(str(error)):
                raise ToolchainError(f"this machine could not build a kernel: {error}") from error
            raise BuildError(str(error)) from error
        finally:
            self._idle.put(worker)
        if key:
            self._cache.put(key, artifact)
        return artifact

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        if self._threads:
            self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def space_of(record: Record, spaces: "Iterable[str | Space]") -> "str | Space":
    """The user's own space that the record came from, or else the name of a built-in one."""
    return next((each for each in spaces if getattr(each, "name", None) == record.space), record.space)


def build_record(record: Record, spaces: "Iterable[str | Space]" = ()) -> Artifact:
    """From the cache, or else from the record's decisions."""
    with BuilderPool(1) as builders:
        return builders.build(record.workload, record.target, space_of(record, spaces), record.decisions)
