"""What runs in Ray's workers.

Compilers and kernels run in child processes, as they do locally. So a worker's own death is never a
kernel's fault, and a kernel's crash comes back as an ordinary result.
"""

import functools
import os
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import ray

from metasched.cluster.nodes import Facts
from metasched.compiler.cache import DiskCache, generator_fingerprint
from metasched.errors import BuildError
from metasched.hardware import device_memory_bytes, host_cpu, local_gpus
from metasched.measure.preflight import check_cuda_compiler, check_toolchain
from metasched.measure.runner_client import RunnerClient
from metasched.measure.runner_pool import RunnerCall, T
from metasched.records import Decisions
from metasched.runtime.artifact import Artifact
from metasched.target import Target
from metasched.version import tool_versions
from metasched.workers import scratch
from metasched.workers.builder_pool import BuilderPool
from metasched.workload import Workload


def software() -> dict[str, str]:
    """What decides which kernel a record's decisions give."""
    versions = {name: version for name, version in tool_versions().items() if "tvm" in name}
    return {**versions, "metasched": f"{tool_versions()['metasched']}+{generator_fingerprint()[:8]}"}


def survey(has_gpus: bool) -> Facts:
    """Also tidies up after earlier runs, whose workers Ray ended without notice."""
    scratch.sweep()
    DiskCache().trim()
    try:
        check_cuda_compiler()
        compiles_cuda = True
    except BuildError:
        compiles_cuda = False
    cpu, gpus = host_cpu(), tuple(local_gpus() if has_gpus else ())
    memory = {device: device_memory_bytes(device) for device in (cpu, *gpus)}
    return Facts(cpu, gpus, memory, compiles_cuda, software())


@functools.cache
def _builder() -> tuple[BuilderPool, Any]:
    """It stays warm for the driver's later tasks: Ray ends idle workers, but not one that owns an object."""
    return BuilderPool(1), ray.put(None)


@dataclass(frozen=True)
class _Pickled:
    """Becomes the object itself in the next process, so that only the builder loads TVM."""

    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (self.content,)


def build(workload: Workload, target: Target, space: str | bytes, decisions: Decisions) -> Artifact:
    """`space` is a name, or a user's own space, pickled."""
    chosen: Any = space if isinstance(space, str) else _Pickled(space)
    return _builder()[0].build(workload, target, chosen, decisions)


class RunnerActor:
    def start(self, target: Target, timeout: float | None) -> None:
        target = replace(target, index=0)  # Ray shows an actor its own GPU only
        check_toolchain(target)
        # Ray sets this to 1, which TVM and BLAS would take as their limit.
        os.environ["OMP_NUM_THREADS"] = str(host_cpu().cores)
        self._runner = RunnerClient(target, timeout)
        self._runner.wait_until_ready()

    def run(self, call: RunnerCall[T]) -> T:
        return call(self._runner)

    def stop(self) -> None:
        self._runner.close()
