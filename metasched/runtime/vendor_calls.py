"""The ways to ask the vendor library for a workload, as plain values."""

from dataclasses import replace

from metasched.errors import DeviceError
from metasched.integers import round_up
from metasched.records import Role, VendorCall
from metasched.target import Target
from metasched.version import tool_versions
from metasched.workload import Matmul, Workload
from metasched.workload.epilogue import parse_steps

# Leading steps that cuBLASLt can fuse, longest first, with their cublasLtEpilogue_t. Its GELU is the tanh
# form. That counts as a baseline for the erf form too, though it does not pass our checks there.
_LT_EPILOGUES = {
    ("bias", "relu"): 6,
    ("bias", "gelu"): 36,
    ("bias", "gelu_tanh"): 36,
    ("bias",): 4,
    ("relu",): 2,
    ("gelu",): 32,
    ("gelu_tanh",): 32,
    (): 1,
}
MAX_ALGORITHMS = 16
# NumPy multiplies integers without BLAS, at about 10**9 operations a second.
_MOST_INTEGER_FLOPS = 2**30


def library_version(target: Target) -> str | None:
    """The vendor library's name and version; None if it is not installed."""
    if target.kind == "cpu":
        return f"NumPy {tool_versions().get('numpy')}"
    from metasched.runtime.cublas_api import cublas_version

    try:
        return f"cuBLAS {cublas_version()}"
    except DeviceError:
        return None


def lt_epilogue(workload: Matmul, fused: bool) -> tuple[int, int]:
    """cuBLASLt's code for the steps that it takes over, and their number."""
    names = tuple(step.op.name for step in parse_steps(workload.epilogue)) if fused else ()
    return next((code, len(steps)) for steps, code in _LT_EPILOGUES.items() if names[: len(steps)] == steps)


def default_calls(workload: Workload, target: Target) -> list[VendorCall]:
    """What a user gets without tuning. The fastest that works is the baseline."""
    if not isinstance(workload, Matmul):
        return [VendorCall("unscheduled", Role.DEFAULT)]
    if target.kind == "cpu":
        practical = workload.in_type.is_float or workload.flops <= _MOST_INTEGER_FLOPS
        return [VendorCall("NumPy", Role.DEFAULT)] if practical else []
    suffix = " + elementwise" if workload.epilogue else ""
    # Only cuBLASLt takes fp8.
    plain = {"algorithm": 0, "fused": False} if workload.in_type.scaled else {}
    calls = [VendorCall(f"cuBLAS{suffix}", Role.DEFAULT, plain)]
    if lt_epilogue(workload, fused=True)[1]:
        calls.append(VendorCall("cuBLASLt epilogue", Role.DEFAULT, {"algorithm": 0, "fused": True}))
    return calls


def algorithm_calls(workload: Matmul) -> list[VendorCall]:
    """cuBLASLt's proposals, with its epilogue and without. They differ for each M, so a range has none."""
    if workload.min_m:
        return []
    return [
        VendorCall(
            f"cuBLASLt{' epilogue' * fused} #{index}", Role.SEARCHED, {"algorithm": index, "fused": fused}
        )
        for fused in ((False, True) if lt_epilogue(workload, fused=True)[1] else (False,))
        for index in range(MAX_ALGORITHMS)
    ]


def is_ragged(workload: Matmul) -> bool:
    return not all(workload.operands[name].rows_aligned(16) for name in "abc")


def padded(workload: Matmul) -> Matmul:
    """The nearest larger workload whose rows are all multiples of 16 bytes."""
    multiple = 16 // min(workload.in_type.size, workload.out_type.size)
    m, n, k = (round_up(extent, multiple) for extent in (workload.m, workload.n, workload.k))
    dense = dict.fromkeys(("lda", "ldb", "ldc", "stride_a", "stride_b", "stride_c"))
    return replace(workload, m=m if workload.transposed("a") else workload.m, n=n, k=k, **dense)  # type: ignore[arg-type]
