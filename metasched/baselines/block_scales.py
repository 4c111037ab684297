"""Brings block scales into the layout that cuBLASLt reads. That is part of each call, and of its time."""

from collections.abc import Mapping
from ctypes import c_int64, c_void_p

from metasched.baselines.cuda_c import support_cubin
from metasched.integers import ceil_div, round_up
from metasched.runtime.cuda_driver import CudaModule
from metasched.workload import Matmul

_THREADS = 256


class BlockScales:
    def __init__(self, workload: Matmul, arch: str) -> None:
        n_blocks, k_blocks = workload.operands["scale_b"].shape
        self._sizes = workload.m, n_blocks, k_blocks
        self._counts = workload.m * k_blocks, n_blocks * round_up(k_blocks, 4)
        self.workspace_bytes = sum(round_up(4 * count, 256) for count in self._counts)
        self._module = CudaModule(support_cubin("baselines/block_scales.cu", workload, (), arch))

    def rearrange(self, addresses: Mapping[str, int], workspace: int, stream: int) -> dict[str, int]:
        """Returns where they now are."""
        moved = {"scale_a": workspace, "scale_b": workspace + round_up(4 * self._counts[0], 256)}
        pointers = map(c_void_p, (addresses["scale_a"], addresses["scale_b"], *moved.values()))
        blocks = ceil_div(max(self._counts), _THREADS)
        self._module.launch("rearrange", blocks, _THREADS, stream, *pointers, *map(c_int64, self._sizes))
        return moved

    def close(self) -> None:
        self._module.close()
