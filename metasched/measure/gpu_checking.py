"""What a GPU harness of any kind needs: a stream, memory, the checker's kernels and a clock."""

import ctypes
import math
from ctypes import c_double, c_int64, c_uint64, c_void_p
from typing import Any

import numpy as np
from cuda.bindings import driver

from metasched.integers import ceil_div
from metasched.measure.cases import INPUT_POISON
from metasched.measure.gpu_timer import GpuClock
from metasched.runtime.cuda_driver import CudaModule, DeviceMemory, call, primary_context
from metasched.target import Target

THREADS = 256
# Eviction hints can keep part of a rotation in L2, so it is several times as large.
_ROTATION_IN_L2S = 4


class Findings(ctypes.Structure):
    """`Findings` in checks.cu."""

    _fields_ = (
        *((name, c_uint64) for name in ("wrong", "strays", "position")),
        *((name, c_double) for name in ("found", "expected", "error_squares", "reference_squares")),
    )

    @property
    def relative_error(self) -> float:
        return math.sqrt(self.error_squares / (self.reference_squares or 1))


class CheckingGpu:
    """`cubin` holds measure/checks.cu, and the kind's own kernels."""

    def __init__(self, target: Target, cubin: bytes) -> None:
        call(driver.cuCtxSetCurrent, primary_context(target.index))
        self.target, self.memory, self._kernels = target, DeviceMemory(), CudaModule(cubin)
        self.stream = int(call(driver.cuStreamCreate, 0))
        self.rotation_bytes = _ROTATION_IN_L2S * target.cache_bytes
        self._flush_memory = self.poisoned(self.rotation_bytes)
        self._workspace = self._workspace_bytes = 0
        self.clock = GpuClock(target, self.stream, self._flush_l2)

    def poisoned(self, byte_count: int) -> int:
        address = self.memory.allocate(byte_count)
        call(driver.cuMemsetD16Async, address, INPUT_POISON, byte_count // 2, self.stream)
        return address

    def workspace(self, byte_count: int) -> int:
        """All kernels share it. A smaller one stays, because graphs that were captured point into it."""
        if byte_count > self._workspace_bytes:
            self._workspace_bytes = max(byte_count, 3 * self._workspace_bytes // 2)
            self._workspace = self.memory.allocate(self._workspace_bytes)
        return self._workspace

    def fill(self, address: int, byte: int, byte_count: int) -> None:
        call(driver.cuMemsetD8Async, address, byte, byte_count, self.stream)

    def copy(self, destination: int, source: int, byte_count: int) -> None:
        call(driver.cuMemcpyDtoDAsync, destination, source, byte_count, self.stream)

    def upload(self, array: Any, address: int = 0) -> int:
        """Without an address, to new memory."""
        array = np.ascontiguousarray(array)
        address = address or self.memory.allocate(array.nbytes)
        call(driver.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, self.stream)
        self.wait()
        return address

    def download(self, value: Any, address: int) -> None:
        """Into a ctypes value, once the stream's work is done."""
        self.wait()
        call(driver.cuMemcpyDtoH, ctypes.addressof(value), address, ctypes.sizeof(value))

    def wait(self) -> None:
        call(driver.cuStreamSynchronize, self.stream)

    def launch(self, kernel: str, items: int, *arguments: Any) -> None:
        """Of a kernel whose threads stride over `items`."""
        blocks = min(ceil_div(items, THREADS), 16 * self.target.cores)
        self._kernels.launch(kernel, blocks, THREADS, self.stream, *arguments)

    def _flush_l2(self) -> None:
        memory, vectors = c_void_p(self._flush_memory), self.rotation_bytes // 16
        self.launch("flush_l2", vectors, memory, c_int64(vectors), memory)

    def close(self) -> None:
        driver.cuStreamSynchronize(self.stream)
        self.clock.close()
        self.memory.close()
        self._kernels.close()
        driver.cuStreamDestroy(self.stream)
