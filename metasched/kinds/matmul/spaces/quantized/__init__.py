"""The design spaces of quantised matmuls.

The workload's TIR decodes and scales its inputs as it loads them, so a plain product's schedules apply to it.
They have names of their own here, because what is learnt of a plain kernel says little of these.
"""

from metasched.kinds.matmul.spaces.cpu_dot import CpuDot
from metasched.kinds.matmul.spaces.cpu_packed import CpuPacked
from metasched.kinds.matmul.spaces.cuda_cores import CudaCores
from metasched.kinds.matmul.spaces.hopper import Hopper
from metasched.kinds.matmul.spaces.quantized.block import HopperScaled
from metasched.kinds.matmul.spaces.quantized.cpu_decode import CpuDecode
from metasched.kinds.matmul.spaces.quantized.decode import Decode
from metasched.kinds.matmul.spaces.quantized.hopper_packed import HopperPacked
from metasched.kinds.matmul.spaces.quantized.mma_scaled import MmaScaled
from metasched.kinds.matmul.spaces.quantized.rounded import HopperRounded
from metasched.kinds.matmul.spaces.quantized.unpacked import HopperUnpacked, MmaUnpacked
from metasched.spaces.base import Space
from metasched.target import Target
from metasched.workload import Matmul


def _scaled(workload: Matmul) -> bool:
    return workload.quantized and not workload.weights


class CpuPackedScaled(CpuPacked):
    name = "cpu_packed_scaled"
    quantized = True

    def share(self, workload: Matmul, target: Target) -> float:
        # It also decodes packed weights where `cpu_decode` cannot serve.
        return super().share(workload, target) * (_scaled(workload) or bool(workload.fusions))


class CpuDotScaled(CpuDot):
    name = "cpu_dot_scaled"
    quantized = True

    def share(self, workload: Matmul, target: Target) -> float:
        return super().share(workload, target) * _scaled(workload)


class CudaCoresQuantized(CudaCores):
    name = "cuda_cores_quantized"
    quantized = True

    def share(self, workload: Matmul, target: Target) -> float:
        return super().share(workload, target) * (workload.quantized and not workload.rounds_activations)


class HopperRowScaled(Hopper):
    """Row scales are steps of the epilogue, so the main loop is that of any fp8 product."""

    name = "hopper_row_scaled"
    quantized = True

    def share(self, workload: Matmul, target: Target) -> float:
        return super().share(workload, target) * (workload.scaling == "row" and _scaled(workload))


QUANTIZED_SPACES: tuple[Space, ...] = (
    Decode(),
    HopperPacked(),
    HopperUnpacked(),
    MmaUnpacked(),
    HopperRowScaled(),
    HopperScaled(),
    HopperRounded(),
    MmaScaled(),
    CudaCoresQuantized(),
    CpuDecode(),
    CpuPackedScaled(),
    CpuDotScaled(),
)
