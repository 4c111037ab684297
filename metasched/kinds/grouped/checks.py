"""Chooses where the kernels are checked."""

from metasched.kinds.grouped.cpu_harness import CpuHarness
from metasched.measure.harness import Harness
from metasched.measure.preflight import check_supported
from metasched.target import Target
from metasched.workload.routed import Routed


def open_harness(workload: Routed, target: Target) -> Harness:
    check_supported(workload, target)
    return CpuHarness(workload, target)
