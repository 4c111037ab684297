"""Checks that come before any trial, so that a fault of the machine is not stored as a kernel's."""

import heapq
from collections.abc import Iterable

from metasched.compiler.nvrtc import check_architecture, include_folders, install_remedy, nvrtc_version
from metasched.errors import InputError, TargetError, ToolchainError
from metasched.hardware import device_memory_bytes, host_cpu, local_gpu
from metasched.target import Target
from metasched.version import check_tvm
from metasched.workload import Workload

_CHECKED_AT_ONCE = 1000


def check_cuda_compiler() -> None:
    nvrtc_version()
    if not any((folder / "cuda_fp16.h").exists() for folder in include_folders()):
        raise ToolchainError(f"CUDA's headers are missing; {install_remedy()}")


def check_toolchain(target: Target) -> None:
    if target != (host_cpu() if target.kind == "cpu" else local_gpu(target.index)):
        raise TargetError(f"{target} is not a device of this machine")
    check_tvm()
    if target.kind == "cuda":
        check_cuda_compiler()
        check_architecture(target.arch)


def check_supported(workload: Workload, target: Target) -> None:
    if refusal := workload.refusal(target.kind == "cuda"):
        raise InputError(f"cannot tune {workload}: {refusal}")


def check_workload(workload: Workload, target: Target, memory_bytes: int | None = None) -> None:
    """`memory_bytes` is for a device of another machine."""
    check_supported(workload, target)
    available = memory_bytes or device_memory_bytes(target)
    if (needed := workload.bytes_to_check(target.kind == "cuda")) > available:
        raise InputError(
            f"tuning {workload} takes {needed / 2**30:.1f} GiB for operands and references, "
            f"and the device has {available / 2**30:.1f} GiB; use a smaller shape"
        )


def check_largest(workloads: Iterable[Workload], target: Target, memory_bytes: int | None = None) -> None:
    """A long list would take seconds to check. Each of the rest is checked when its turn comes."""
    for workload in (workloads := list(workloads)):
        check_supported(workload, target)
    available = memory_bytes or device_memory_bytes(target)
    for workload in heapq.nlargest(_CHECKED_AT_ONCE, workloads, key=lambda each: each.rough_bytes):
        check_workload(workload, target, available)
