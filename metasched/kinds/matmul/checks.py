"""Chooses where a matmul's kernels are checked."""

from metasched.measure.harness import Harness
from metasched.target import Target
from metasched.workload import Matmul


def open_harness(workload: Matmul, target: Target) -> Harness:
    if target.kind == "cpu":
        from metasched.kinds.matmul.cpu_harness import CpuHarness

        return CpuHarness(workload, target)
    from metasched.kinds.matmul.gpu_harness import GpuHarness

    return GpuHarness(workload, target)
