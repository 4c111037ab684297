"""What the kernels are raced against: a library's matmul for each group that has rows."""

from metasched.kinds.grouped.library import EachGroup, NumpyLibrary, TorchLibrary
from metasched.records import Role, VendorCall
from metasched.runtime.executable import Executable
from metasched.target import Target
from metasched.workload.routed import Routed

LABEL, SPACE = "Vendor", None
_PYTORCH = VendorCall("PyTorch", Role.DEFAULT)


def default_calls(workload: Routed, target: Target) -> list[VendorCall]:
    name = "NumPy" if target.kind == "cpu" else "cuBLAS"
    decoded = workload.weights or (workload.in_type.scaled and target.kind == "cuda")
    return [VendorCall(f"{name} on decoded weights" if decoded else name, Role.DEFAULT)]


def pytorch_call(workload: Routed) -> VendorCall | None:
    return _PYTORCH if not workload.weights and workload.output.dtype == workload.in_type else None


def may_serve(workload: Routed, target: Target) -> bool:
    """On packed weights the library multiplies a decoded copy, which a user does not have.

    cuBLAS is told the groups' sizes beforehand, which a model knows only on the device.
    """
    return not workload.weights and target.kind == "cpu"


def searched_calls(workload: Routed, target: Target) -> list[VendorCall]:
    return []


def padded(workload: Routed, target: Target) -> None:
    return None


def load(call: VendorCall, workload: Routed, target: Target) -> Executable:
    if target.kind == "cuda":
        from metasched.kinds.grouped.gpu.cublas import CublasGroups

        return CublasGroups(call.name, workload, target)
    return EachGroup(call.name, workload, TorchLibrary() if call == _PYTORCH else NumpyLibrary())
