"""The ways to ask the vendor library for a matmul."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from metasched.baselines.cublas_enums import MAX_ALGORITHMS, lt_epilogue
from metasched.integers import round_up
from metasched.records import Role, VendorCall
from metasched.runtime.executable import Executable
from metasched.target import Target
from metasched.workload import Matmul
from metasched.workload.fusions import unfused_products
from metasched.workload.operand import ROWS

LABEL, SPACE = "Vendor", None
_PYTORCH = VendorCall("PyTorch", Role.DEFAULT)
# NumPy multiplies integers without BLAS, at about 10**9 operations a second.
_MOST_INTEGER_FLOPS = 2**30


def default_calls(workload: Matmul, target: Target) -> list[VendorCall]:
    if workload.weights:
        calls = default_calls(replace(workload, weights=None, scaling=None), target)
        return [replace(call, name=f"{call.name} on decoded weights") for call in calls]
    if target.kind == "cpu":
        practical = workload.in_type.is_float or workload.flops <= _MOST_INTEGER_FLOPS
        return [VendorCall("NumPy", Role.DEFAULT)] if practical else []
    if workload.fusions:
        calls = default_calls(unfused_products(workload)[1], target)
        return [replace(call, name=f"{call.name}, unfused") for call in calls]
    suffix = " + elementwise" if workload.epilogue else ""
    # Only cuBLASLt takes fp8.
    plain = {"algorithm": 0, "fused": False} if workload.in_type.scaled else {}
    calls = [VendorCall(f"cuBLAS{suffix}", Role.DEFAULT, plain)]
    if lt_epilogue(workload, fused=True)[1]:
        calls.append(VendorCall("cuBLASLt epilogue", Role.DEFAULT, {"algorithm": 0, "fused": True}))
    return calls


def pytorch_call(workload: Matmul) -> VendorCall | None:
    plain = workload.in_type.is_float and workload.out_dtype == workload.dtype and not workload.accumulate
    return _PYTORCH if plain and not workload.quantized else None


def may_serve(workload: Matmul, target: Target) -> bool:
    """On packed weights the library multiplies a decoded copy, which a user does not have.

    Nor does it promise any order of summation.
    """
    return not workload.weights and not workload.invariant


def searched_calls(workload: Matmul, target: Target) -> list[VendorCall]:
    """cuBLASLt's proposals, with its epilogue and without. They differ for each M, so a range has none."""
    if target.kind == "cpu" or workload.min_m or workload.weights:
        return []
    if workload.fusions:
        return searched_calls(unfused_products(workload)[1], target)
    return [
        VendorCall(
            f"cuBLASLt{' epilogue' * fused} #{index}", Role.SEARCHED, {"algorithm": index, "fused": fused}
        )
        for fused in ((False, True) if lt_epilogue(workload, fused=True)[1] else (False,))
        for index in range(MAX_ALGORITHMS)
    ]


def padded(workload: Matmul, target: Target) -> Matmul | None:
    """cuBLAS is fast only where every row is a multiple of 16 bytes."""
    if target.kind == "cpu" or not workload.is_ragged or workload.quantized or workload.fusions:
        return None
    multiple = 16 // min(workload.in_type.size, workload.out_type.size)
    m, n, k = (round_up(extent, multiple) for extent in (workload.m, workload.n, workload.k))
    dense = dict.fromkeys(("lda", "ldb", "ldc", "stride_a", "stride_b", "stride_c"))
    return replace(workload, m=m if workload.transposed("a") else workload.m, n=n, k=k, **dense)  # type: ignore[arg-type]


def load(call: VendorCall, workload: Matmul, target: Target) -> Executable:
    if workload.fusions and target.kind != "cpu":
        from metasched.baselines.unfused import Unfused

        return Unfused(workload, target, lambda plain: load(call, plain, target))
    if workload.weights:
        from metasched.baselines.decoded import CublasOnDecoded, NumpyOnDecoded

        if target.kind == "cpu":
            return NumpyOnDecoded(call.name, workload)
        return CublasOnDecoded(workload, lambda plain: load(call, plain, target))
    if workload.min_m:
        return _AtEachM(call, workload, target)
    if call == _PYTORCH:
        from metasched.baselines.torch_matmul import TorchMatmul

        return TorchMatmul(workload)
    if target.kind == "cpu":
        from metasched.baselines.numpy_matmul import NumpyMatmul

        return NumpyMatmul(workload)
    from metasched.baselines.cublas import CublasMatmul

    return CublasMatmul(call, workload, target)


class _AtEachM:
    """The library on a range of M: it sets up each M when that is first asked for."""

    def __init__(self, call: VendorCall, workload: Matmul, target: Target) -> None:
        self._load: Callable[[int], Executable] = lambda m: load(call, workload.at(m), target)
        self._loaded = {workload.m: self._load(workload.m)}
        self.name, self.workspace_bytes = call.name, self._loaded[workload.m].workspace_bytes

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], object]:
        m = addresses[ROWS]
        return (self._loaded.get(m) or self._loaded.setdefault(m, self._load(m))).bind(addresses, stream)

    def close(self) -> None:
        for executable in self._loaded.values():
            executable.close()
