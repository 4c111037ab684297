"""The least time that a device could take, from its peak rates."""

from dataclasses import dataclass

from metasched.measure.worker import Worker
from metasched.target import Target
from metasched.workload import Matmul

# Multiply-adds of one multiprocessor in a cycle, dense: 16-bit on tensor cores, float32, float64.
# Other inputs on tensor cores scale from the first by their size.
_GPU_RATES = {80: (1024, 64, 64), 86: (512, 128, 2), 89: (512, 128, 2), 90: (2048, 128, 128)}
_PROBE_SECONDS = 120


@dataclass(frozen=True)
class Roofline:
    target: Target
    cycles_per_second: float  # a multiprocessor's clock, or the vector multiply-adds of a CPU core
    bytes_per_second: float

    @classmethod
    def of(cls, target: Target) -> "Roofline | None":
        """A GPU's follows from its boost clocks, and a CPU's is measured. None for a GPU unknown to us."""
        if target.kind == "cpu":
            probe = Worker("metasched.measure.cpu_peaks:CpuPeaks", target)
            try:
                return cls(target, *probe.call("measure", timeout=_PROBE_SECONDS))
            finally:
                probe.stop()
        if target.sm not in _GPU_RATES:
            return None
        from metasched.runtime.cuda_driver import gpu_attribute

        hertz, memory_hertz = (
            1000 * gpu_attribute(target.index, name) for name in ("CLOCK_RATE", "MEMORY_CLOCK_RATE")
        )
        bus_bytes = gpu_attribute(target.index, "GLOBAL_MEMORY_BUS_WIDTH") / 8
        return cls(target, hertz, 2 * memory_hertz * bus_bytes)  # two transfers a clock

    def _multiply_adds_a_cycle(self, workload: Matmul) -> float:
        if self.target.kind == "cpu":
            return self.target.vector_bytes / workload.accumulator.size
        tensor, single, double = _GPU_RATES[self.target.sm]
        dtype = workload.product_type
        return double if dtype.size == 8 else tensor * 2 / dtype.size if dtype.tensor_core_sm else single

    def least_seconds(self, workload: Matmul) -> float:
        rate = self._multiply_adds_a_cycle(workload) * self.target.cores * self.cycles_per_second
        return max(workload.flops / 2 / rate, workload.bytes_moved / self.bytes_per_second)
