"""Loads a function's kernel, which takes the address of each parameter under its slot's name."""

import functools
from collections.abc import Callable, Mapping

from metasched.errors import BuildError, summary
from metasched.records import VendorCall
from metasched.runtime.artifact import WORKSPACE, Artifact
from metasched.runtime.executable import Executable
from metasched.target import Target
from metasched.workload import Function


def load_function(source: Artifact | VendorCall, workload: Function, target: Target) -> Executable:
    """No library has a user's function, so a vendor call stands for the unscheduled one."""
    artifact = source if isinstance(source, Artifact) else _baseline(workload, target)
    if target.kind == "cuda":
        return _GpuFunction(artifact)
    from metasched.runtime.cpu import CpuExecutable

    return CpuExecutable(artifact, workload.slots, target)


@functools.lru_cache(maxsize=1)
def _baseline(workload: Function, target: Target) -> Artifact:
    from metasched.compiler.builder import Builder

    try:
        return Builder().build(workload, target, "unscheduled", {})
    except (RuntimeError, TypeError, ValueError) as error:
        raise BuildError(f"the unscheduled function does not compile: {summary(error)}") from error


class _GpuFunction:
    """Gives each temporary, which is named `workspace_<offset>`, its address."""

    def __init__(self, artifact: Artifact) -> None:
        from metasched.runtime.cuda import CudaExecutable

        self.name, self.workspace_bytes = artifact.name, artifact.workspace_bytes
        self._launches = CudaExecutable(artifact)
        names = {name for launch in artifact.launches for name in launch.arguments}
        self._offsets = {name: int(name.rpartition("_")[2]) for name in names if name.startswith(WORKSPACE)}

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], object]:
        temporaries = {name: addresses[WORKSPACE] + offset for name, offset in self._offsets.items()}
        return self._launches.bind({**addresses, **temporaries}, stream)

    def close(self) -> None:
        self._launches.close()
