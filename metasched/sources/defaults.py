"""Kernels for untuned workloads that no library can compute. Each is built and checked once, then cached."""

import os
import threading

from metasched.compiler.cache import DiskCache, kernel_cache_key
from metasched.runtime.artifact import Artifact
from metasched.runtime.kernel import Kernel
from metasched.target import Target
from metasched.workers.worker import Worker
from metasched.workload import Workload

# A worker takes seconds to start, and a model asks for one kernel after another. But it holds device memory.
_LINGER_SECONDS = 5


class _Checker:
    def __init__(self) -> None:
        self.start_afresh()
        os.register_at_fork(after_in_child=self.start_afresh)

    def start_afresh(self) -> None:
        self.lock = threading.Lock()
        self._worker = Worker("metasched.measure.default_kernel:DefaultKernels")
        self._calls = 0

    def checked(self, workload: Workload, target: Target) -> Artifact:
        """The caller holds the lock."""
        self._calls += 1
        try:
            artifact: Artifact = self._worker.call("checked", workload, target, timeout=None)
        except BaseException:
            self._worker.stop()  # after a fault, a GPU's context is of no more use
            raise
        timer = threading.Timer(_LINGER_SECONDS, self._stop_if_idle, [self._calls])
        timer.daemon = True
        timer.start()
        return artifact

    def _stop_if_idle(self, calls: int) -> None:
        with self.lock:
            if calls == self._calls:
                self._worker.stop()


_checker = _Checker()
_kernels: dict[tuple[Workload, Target, int], Kernel] = {}


def default_kernel(workload: Workload, target: Target) -> Kernel:
    with _checker.lock:
        if (known := (workload, target, target.index)) not in _kernels:
            cache, key = DiskCache(), kernel_cache_key(workload, target, "checked default", {})
            if (artifact := cache.get(key)) is None:
                cache.put(key, artifact := _checker.checked(workload, target))
            _kernels[known] = Kernel.from_artifact(workload, target, artifact)
        return _kernels[known]
