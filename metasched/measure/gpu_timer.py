"""Times launches with CUDA events."""

import math
from collections.abc import Callable, Sequence

from cuda.bindings import driver

from metasched.runtime.cuda_driver import call

# Launches in a graph: enough for its start not to count, unless they would take long.
_FEWEST_LAUNCHES, _MOST_LAUNCHES = 8, 512
_LONGEST_IN_SAMPLES = 16


class GpuTimer:
    screen_seconds, race_seconds = 0.0002, 0.001  # the length of a sample

    def __init__(
        self,
        launches: Sequence[Callable[[], object]],
        stream: int,
        sample_seconds: float,
        flush: Callable[[], None],
    ) -> None:
        self._launches, self._stream, self._flush = launches, stream, flush
        self._events = [call(driver.cuEventCreate, 0) for _ in range(2)]
        once = self._elapsed(launches[0], launches[0])
        fewest = min(_FEWEST_LAUNCHES, _LONGEST_IN_SAMPLES * sample_seconds / once)
        wanted = min(_MOST_LAUNCHES, max(fewest, sample_seconds / once))
        self._count = len(launches) * math.ceil(wanted / len(launches))

        call(driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            for index in range(self._count):
                launches[index % len(launches)]()
        finally:
            graph = call(driver.cuStreamEndCapture, stream)
        self._graph = call(driver.cuGraphInstantiate, graph, 0)
        call(driver.cuGraphDestroy, graph)

    def _elapsed(self, before: Callable[[], object], timed: Callable[[], object]) -> float:
        """`before` keeps the GPU busy while the host queues the rest, which keeps the host's time out."""
        before()
        call(driver.cuEventRecord, self._events[0], self._stream)
        timed()
        call(driver.cuEventRecord, self._events[1], self._stream)
        call(driver.cuEventSynchronize, self._events[1])
        return float(call(driver.cuEventElapsedTime, *self._events)) / 1000

    def _replay(self) -> None:
        call(driver.cuGraphLaunch, self._graph, self._stream)

    def sample(self) -> float:
        return self._elapsed(self._replay, self._replay) / self._count

    def cold_sample(self) -> float:
        def flush_at_length() -> None:
            for _ in range(4):
                self._flush()

        return self._elapsed(flush_at_length, self._launches[0])

    def close(self) -> None:
        driver.cuGraphExecDestroy(self._graph)
        for event in self._events:
            driver.cuEventDestroy(event)
