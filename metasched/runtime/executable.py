"""One calling convention for generated kernels and vendor libraries, on the CPU and the GPU."""

import bisect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from metasched.runtime.artifact import ROWS, Artifact
from metasched.target import Target
from metasched.workload import Workload


class Executable(Protocol):
    name: str
    workspace_bytes: int

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], object]:
        """A call on the operands and `workspace` at these addresses, with these run-time extents."""
        ...

    def close(self) -> None: ...


class ByRows:
    """Serves a range of M with several executables, each keyed by the least M that it takes."""

    def __init__(self, executables: Mapping[int, Executable]) -> None:
        self._starts, self._executables = list(executables), list(executables.values())
        self.name = self._executables[-1].name
        self.workspace_bytes = max(each.workspace_bytes for each in self._executables)

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], object]:
        return self._executables[bisect.bisect(self._starts, addresses[ROWS]) - 1].bind(addresses, stream)

    def close(self) -> None:
        for executable in self._executables:
            executable.close()


def on_device(target: Target) -> AbstractContextManager[None]:
    """Makes a GPU's context current, which loading and launching need."""
    if target.kind == "cpu":
        return nullcontext()
    from metasched.runtime.cuda_driver import on_gpu

    return on_gpu(target.index)


def load_executable(artifact: Artifact, workload: Workload, target: Target) -> Executable:
    """On a GPU, the device's context must be current."""
    if target.kind == "cpu":
        from metasched.runtime.cpu import CpuExecutable

        return CpuExecutable(artifact, workload.operands, target, workload.run_time_extents)
    from metasched.runtime.cuda import CudaExecutable

    return CudaExecutable(artifact)
