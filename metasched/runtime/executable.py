"""One calling convention for generated kernels and vendor libraries, on the CPU and the GPU."""

from collections.abc import Callable, Mapping
from typing import Protocol

from metasched.records import VendorCall
from metasched.runtime.artifact import ROWS, Artifact
from metasched.target import Target
from metasched.workload import Matmul


class Executable(Protocol):
    name: str
    workspace_bytes: int

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], object]:
        """A call on the operands (and `workspace`, and with the value `m`) at these addresses."""
        ...

    def close(self) -> None: ...


def parameters(workload: Matmul) -> list[str]:
    """Of a CPU kernel, in order."""
    return [*workload.operands, *([ROWS] if workload.min_m else [])]


class _VendorAtEachM:
    """The library on a range of M: it sets up each M when that is first asked for."""

    def __init__(self, call: VendorCall, workload: Matmul, target: Target) -> None:
        self._load: Callable[[int], Executable] = lambda m: load_executable(call, workload.at(m), target)
        self._loaded = {workload.m: self._load(workload.m)}
        self.name, self.workspace_bytes = call.name, self._loaded[workload.m].workspace_bytes

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], object]:
        m = addresses[ROWS]
        return (self._loaded.get(m) or self._loaded.setdefault(m, self._load(m))).bind(addresses, stream)

    def close(self) -> None:
        for executable in self._loaded.values():
            executable.close()


def load_executable(source: Artifact | VendorCall, workload: Matmul, target: Target) -> Executable:
    """On a GPU, the device's context must be current."""
    if isinstance(source, Artifact) and target.kind == "cpu":
        from metasched.runtime.cpu import CpuExecutable

        return CpuExecutable(source, parameters(workload), target)
    if isinstance(source, Artifact):
        from metasched.runtime.cuda import CudaExecutable

        return CudaExecutable(source)
    if workload.min_m:
        return _VendorAtEachM(source, workload, target)
    if target.kind == "cpu":
        from metasched.runtime.numpy_matmul import NumpyMatmul

        return NumpyMatmul(workload)
    from metasched.runtime.cublas import CublasMatmul

    return CublasMatmul(source, workload, target)
