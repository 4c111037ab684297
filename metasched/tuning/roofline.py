"""The least time that a device could take, from its peak rates."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from metasched.paths import cache_folder
from metasched.records import digest
from metasched.target import Target
from metasched.workers.worker import Worker
from metasched.workload import DType, Workload, kind_part

# Multiply-adds of one multiprocessor in a cycle, dense: 16-bit on tensor cores, float32, float64.
# Other inputs on tensor cores scale from the first by their size.
_GPU_RATES = {80: (1024, 64, 64), 86: (512, 128, 2), 89: (512, 128, 2), 90: (2048, 128, 128)}
# The cards that run at those rates. Others of the same architectures are cut down, an H20 to a quarter.
_FULL_RATE = re.compile(r"\b(A100|A10|A40|L4|L40S|H100|H200|GH200)\b")
# A kernel cannot be launched, filled and drained in less.
LAUNCH_SECONDS = {"cuda": 2.2e-6, "cpu": 3e-6}
# For reports that are made away from the GPU: the top clock in MHz, and the memory's GB/s, by driver's name.
_NOMINAL = {
    "NVIDIA A100-SXM4-40GB": (1410, 1555),
    "NVIDIA A100-SXM4-80GB": (1410, 2039),
    "NVIDIA A100-PCIE-40GB": (1410, 1555),
    "NVIDIA A100 80GB PCIe": (1410, 1935),
    "NVIDIA A10": (1695, 600),
    "NVIDIA A40": (1740, 696),
    "NVIDIA L4": (2040, 300),
    "NVIDIA L40S": (2520, 864),
    "NVIDIA H100 80GB HBM3": (1980, 3350),
    "NVIDIA H100 PCIe": (1755, 2000),
    "NVIDIA H100 NVL": (1785, 3900),
    "NVIDIA H200": (1980, 4800),
}
_PROBE_SECONDS = 120


def multiplied_type(workload: Workload) -> DType | None:
    """The type whose peak rate bounds the workload; None if there is no such one."""
    dtype: DType | None = kind_part(workload.kind, "features").multiplied_type(workload)
    return dtype


@dataclass(frozen=True)
class Roofline:
    target: Target
    cycles_per_second: float  # a multiprocessor's clock, or the vector multiply-adds of a CPU core
    bytes_per_second: float
    origin: str = "measured"

    @classmethod
    def of(cls, target: Target) -> "Roofline | None":
        """For a local device. A GPU's follows from its boost clocks, and a CPU's is measured.

        None for a GPU unknown to us.
        """
        if target.kind == "cpu":
            probe = Worker("metasched.measure.cpu_peaks:CpuPeaks", target)
            try:
                measured = cls(target, *probe.call("measure", timeout=_PROBE_SECONDS))
            finally:
                probe.stop()
            measured._remember()
            return measured
        if target.sm not in _GPU_RATES or not _FULL_RATE.search(target.model):
            return None
        from metasched.runtime.cuda_driver import gpu_attribute

        hertz, memory_hertz = (
            1000 * gpu_attribute(target.index, name) for name in ("CLOCK_RATE", "MEMORY_CLOCK_RATE")
        )
        bus_bytes = gpu_attribute(target.index, "GLOBAL_MEMORY_BUS_WIDTH") / 8
        return cls(target, hertz, 2 * memory_hertz * bus_bytes, "nominal")  # two transfers a clock

    @classmethod
    def known(cls, target: Target) -> "Roofline | None":
        """Without the device: a listed GPU's nominal peaks, or those that a CPU has shown on this machine."""
        if target.kind == "cuda":
            if target.model not in _NOMINAL or target.sm not in _GPU_RATES:
                return None
            megahertz, gigabytes = _NOMINAL[target.model]
            return cls(target, megahertz * 1e6, gigabytes * 1e9, "nominal")
        with suppress(OSError, ValueError, TypeError):
            cycles, bandwidth = map(float, json.loads(_peaks_file(target).read_bytes()))
            if 0 < cycles < math.inf and 0 < bandwidth < math.inf and target.vector_bytes:
                return cls(target, cycles, bandwidth)
        return None

    def _remember(self) -> None:
        """The highest so far, since a busy machine can only measure too little."""
        before, file = self.known(self.target) or self, _peaks_file(self.target)
        cycles = max(self.cycles_per_second, before.cycles_per_second)
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps([cycles, max(self.bytes_per_second, before.bytes_per_second)]))

    def _multiply_adds_a_cycle(self, workload: Workload) -> float:
        dtype = multiplied_type(workload)
        assert dtype is not None
        if self.target.kind == "cpu":
            return self.target.vector_bytes / dtype.accumulator.size
        tensor, single, double = _GPU_RATES[self.target.sm]
        return double if dtype.size == 8 else tensor * 2 / dtype.size if dtype.tensor_core_sm else single

    def peak_flops(self, workload: Workload) -> float:
        """For the workload's dtype."""
        return 2 * self._multiply_adds_a_cycle(workload) * self.target.cores * self.cycles_per_second

    def compute_seconds(self, workload: Workload) -> float:
        return workload.flops / self.peak_flops(workload)

    def memory_seconds(self, workload: Workload) -> float:
        return workload.bytes_moved / self.bytes_per_second

    def least_seconds(self, workload: Workload) -> float:
        return max(self.compute_seconds(workload), self.memory_seconds(workload))

    def bound(self, workload: Workload) -> str:
        """What takes longest: `compute`, `memory`, or the `launch` itself."""
        times = {"compute": self.compute_seconds(workload), "memory": self.memory_seconds(workload)}
        times["launch"] = LAUNCH_SECONDS[self.target.kind]
        return max(times, key=times.__getitem__)


def _peaks_file(target: Target) -> Path:
    return cache_folder() / "peaks" / f"{digest(target.identity())}.json"
