"""Chooses where the kernels are checked."""

from metasched.kinds.grouped.cpu_harness import CpuHarness
from metasched.measure.harness import Harness
from metasched.measure.preflight import check_supported
from metasched.target import Target
from metasched.workload.routed import Routed


def open_harness(workload: Routed, target: Target) -> Harness:
    check_supported(workload, target)
    if target.kind == "cpu":
        return CpuHarness(workload, target)
    from metasched.kinds.grouped.gpu.harness import GpuHarness

    return GpuHarness(workload, target)
