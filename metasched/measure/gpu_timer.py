"""Times launches with CUDA events."""

import functools
import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from typing import Any

from cuda.bindings import driver

from metasched.compiler.nvrtc import compile_cubin
from metasched.records import Timing
from metasched.runtime.cuda_driver import CudaModule, DeviceMemory, call
from metasched.target import Target

# Launches in a graph. Two can overlap, and are worth their time unless that is long. Past about 200 kernels
# in a graph, some launches take 0.3 us more, and a fast contender must not pay that alone.
_FEWEST_LAUNCHES, _MOST_LAUNCHES = 2, 32
_LONGEST_IN_SAMPLES = 16
# These must outlast the host's call of the library, which after a pause can take 0.4 ms.
_COLD_FLUSHES = 16

# Like `x.add_(1)` on 4,096 floats in PyTorch. It knows nothing of dependent launch, so nothing overlaps it.
_SPACER = """extern "C" __global__ void spacer(float4* values) {
  float4& each = values[blockIdx.x * blockDim.x + threadIdx.x];
  each = make_float4(each.x + 1, each.y + 1, each.z + 1, each.w + 1);
}"""
_SPACER_BLOCKS, _SPACER_THREADS = 8, 128
_SPACERS = 128  # in the graph that times them alone

Launch = Callable[[], object]


@functools.cache
def _spacer_cubin(arch: str) -> bytes:
    return compile_cubin(_SPACER, arch)[0]


class _Graph:
    def __init__(self, stream: int, launches: Sequence[Launch]) -> None:
        call(driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            for launch in launches:
                launch()
        finally:
            graph = call(driver.cuStreamEndCapture, stream)
        self._stream, self._graph = stream, call(driver.cuGraphInstantiate, graph, 0)
        call(driver.cuGraphDestroy, graph)

    def replay(self) -> None:
        call(driver.cuGraphLaunch, self._graph, self._stream)

    def close(self) -> None:
        driver.cuGraphExecDestroy(self._graph)


class GpuClock:
    """What the timers of one stream share. `flush` empties the L2."""

    def __init__(self, target: Target, stream: int, flush: Callable[[], None]) -> None:
        self.stream, self.flush = stream, flush
        self._events: list[Any] = [call(driver.cuEventCreate, 0) for _ in range(2)]
        self._memory, self._module = DeviceMemory(), CudaModule(_spacer_cubin(target.arch))
        size = 16 * _SPACER_BLOCKS * _SPACER_THREADS
        self._values = self._memory.allocate(size)
        call(driver.cuMemsetD8Async, self._values, 0, size, stream)
        self.spacer()
        self._spacers = _Graph(stream, [self.spacer] * _SPACERS)
        self._recent = deque((self._time_spacers() for _ in range(5)), maxlen=5)

    def spacer(self) -> None:
        self._module.launch("spacer", _SPACER_BLOCKS, _SPACER_THREADS, self.stream, c_void_p(self._values))

    def _time_spacers(self) -> float:
        return self.elapsed(self._spacers.replay, self._spacers.replay) / _SPACERS

    def spacer_seconds(self) -> float:
        """Timed beside every sample, because it follows the chip's clock, which falls under load."""
        self._recent.append(self._time_spacers())
        return statistics.median(self._recent)

    def elapsed(self, before: Launch, timed: Launch) -> float:
        """`before` keeps the GPU busy while the host queues the rest, which keeps the host's time out."""
        before()
        call(driver.cuEventRecord, self._events[0], self.stream)
        timed()
        call(driver.cuEventRecord, self._events[1], self.stream)
        call(driver.cuEventSynchronize, self._events[1])
        return float(call(driver.cuEventElapsedTime, *self._events)) / 1000

    def close(self) -> None:
        self._spacers.close()
        for event in self._events:
            driver.cuEventDestroy(event)
        self._module.close()
        self._memory.close()


class GpuTimer:
    """In context, each launch follows a small kernel of another kind, whose own time is taken off."""

    screen_seconds, race_seconds = 0.0002, 0.001  # the length of a sample

    def __init__(
        self, clock: GpuClock, launches: Sequence[Launch], sample_seconds: float, timing: Timing
    ) -> None:
        self._clock, self._first, self._in_context = clock, launches[0], timing is not Timing.BACK_TO_BACK
        once = clock.elapsed(self._first, self._first)
        fewest = min(_FEWEST_LAUNCHES, _LONGEST_IN_SAMPLES * sample_seconds / once)
        wanted = min(_MOST_LAUNCHES, max(fewest, sample_seconds / once))
        calls = list(launches) * math.ceil(wanted / len(launches))
        self._count = len(calls)
        spaced = [launch for each in calls for launch in (clock.spacer, each)]
        self._graph = _Graph(clock.stream, spaced if self._in_context else calls)
        sets = f"{len(launches)} set{'s' * (len(launches) > 1)} of operands"
        self.method = f"launches {timing.phrase} in a CUDA graph, over {sets}"

    def _warm_up(self) -> None:
        """A short kernel's time depends by up to a tenth on a state of the GPU that outlasts graphs.

        Only a kernel of many blocks changes it, as the flush does. So each sample draws that state anew.
        """
        self._clock.flush()
        self._graph.replay()

    def sample(self) -> float:
        total = self._clock.elapsed(self._warm_up, self._graph.replay) / self._count
        if not self._in_context:
            return total
        return max(total - self._clock.spacer_seconds(), total / 8)  # a time must stay positive

    def cold_sample(self) -> float:
        def flush_at_length() -> None:
            for _ in range(_COLD_FLUSHES):
                self._clock.flush()

        return self._clock.elapsed(flush_at_length, self._first)

    def close(self) -> None:
        self._graph.close()
