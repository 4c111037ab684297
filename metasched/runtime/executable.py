"""One calling convention for generated kernels and vendor libraries, on the CPU and the GPU."""

from collections.abc import Callable, Mapping
from typing import Protocol

from metasched.records import VendorCall
from metasched.runtime.artifact import Artifact
from metasched.target import Target
from metasched.workload import Matmul


class Executable(Protocol):
    name: str
    workspace_bytes: int

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], object]:
        """A call on the operands (and `workspace`) at these addresses, for this thread to make."""
        ...

    def close(self) -> None: ...


def load_executable(source: Artifact | VendorCall, workload: Matmul, target: Target) -> Executable:
    """On a GPU, the device's context must be current."""
    if isinstance(source, Artifact) and target.kind == "cpu":
        from metasched.runtime.cpu import CpuExecutable

        return CpuExecutable(source, workload.operands, target)
    if isinstance(source, Artifact):
        from metasched.runtime.cuda import CudaExecutable

        return CudaExecutable(source)
    if target.kind == "cpu":
        from metasched.runtime.numpy_matmul import NumpyMatmul

        return NumpyMatmul(workload)
    from metasched.runtime.cublas import CublasMatmul

    return CublasMatmul(source, workload, target)
