"""Where kernels are built and measured."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from metasched.compiler.cache import DiskCache
from metasched.hardware import MAX_THREADS, device_memory_bytes, local_gpus, resolve_target, usable_cpus
from metasched.integers import whole_number
from metasched.measure.preflight import check_toolchain
from metasched.measure.runner_client import RunnerClient
from metasched.measure.runner_pool import LocalDevice, RunnerPool, Runners, SoleRunner
from metasched.target import Target
from metasched.workers import scratch
from metasched.workers.builder_pool import BuilderPool, Builders

_MAX_BUILDERS = 32


@dataclass(frozen=True)
class WorkerPools:
    target: Target
    builders: Builders
    runners: Runners
    memory_bytes: int  # of one device


def _builder_count(busy_cpus: int) -> int:
    name = "METASCHED_BUILDERS"
    if given := os.environ.get(name):
        return whole_number(name, int(given) if given.isdecimal() else given, most=MAX_THREADS)
    return min(max(1, usable_cpus() - busy_cpus), _MAX_BUILDERS)


@contextmanager
def local_pools(name: str | Target, timeout: float | None, all_gpus: bool) -> Iterator[WorkerPools]:
    """With `all_gpus`, every GPU of the target's model measures."""
    target = resolve_target(name)
    check_toolchain(target)
    scratch.sweep()
    several = all_gpus and target.kind == "cuda"
    devices = [gpu for gpu in local_gpus() if gpu == target] if several else [target]
    if target.kind == "cuda":
        from metasched.measure.gpu_sharing import warn_if_shared

        for device in devices:
            warn_if_shared(device)
    # On GPUs the runners and this process work while the builders do.
    busy = (1 + len(devices)) * (target.kind == "cuda" and usable_cpus() > 4)
    with ExitStack() as resources:
        resources.callback(DiskCache().trim)
        builders = resources.enter_context(BuilderPool(_builder_count(busy)))
        runners: Runners
        if several:
            runners = pool = resources.enter_context(closing(RunnerPool()))
            for device in devices:
                pool.add(LocalDevice(RunnerClient(device, timeout)))
        else:
            runners = SoleRunner(resources.enter_context(closing(RunnerClient(target, timeout))))
        yield WorkerPools(target, builders, runners, min(map(device_memory_bytes, devices)))
