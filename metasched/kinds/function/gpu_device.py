"""The GPU under a function's harness. Operands go there and back whole, with their guard bands."""

from collections.abc import Callable, Mapping

from cuda.bindings import driver

from metasched.kinds.function.guarded import Guarded
from metasched.measure.cases import POISON
from metasched.measure.gpu_timer import GpuClock, GpuTimer
from metasched.records import Timing
from metasched.runtime.artifact import WORKSPACE
from metasched.runtime.cuda_driver import DeviceMemory, call, primary_context
from metasched.runtime.executable import Executable
from metasched.target import Target

_FLUSH_IN_L2S = 4


class Gpu:
    screen_seconds, race_seconds = GpuTimer.screen_seconds, GpuTimer.race_seconds

    def __init__(self, target: Target) -> None:
        call(driver.cuCtxSetCurrent, primary_context(target.index))
        self._memory = DeviceMemory()
        # It waits for the default stream, on which the copies run, and they for it.
        self._stream = int(call(driver.cuStreamCreate, 0))
        self._copies: dict[Guarded, int] = {}
        self._workspace = self._workspace_bytes = 0
        self._flush_bytes = _FLUSH_IN_L2S * target.cache_bytes
        self._flush_memory = self._memory.allocate(self._flush_bytes)
        self._clock = GpuClock(target, self._stream, self._flush_l2)

    def bind(self, executable: Executable, operands: Mapping[str, Guarded]) -> Callable[[], object]:
        for each in operands.values():
            if each not in self._copies:
                self._copies[each] = self._memory.allocate(each.memory.size)
            call(driver.cuMemcpyHtoD, self._copies[each], each.memory.ctypes.data, each.memory.size)
        if executable.workspace_bytes > self._workspace_bytes:
            # The smaller one stays, because graphs that were captured earlier point into it.
            self._workspace_bytes = executable.workspace_bytes
            self._workspace = self._memory.allocate(self._workspace_bytes)
        if executable.workspace_bytes:  # or a kernel could pass on what an earlier one left there
            call(driver.cuMemsetD8Async, self._workspace, POISON, executable.workspace_bytes, self._stream)
        addresses = {slot: self._copies[each] + each.start for slot, each in operands.items()}
        return executable.bind({**addresses, WORKSPACE: self._workspace}, self._stream)

    def fetch(self, operands: Mapping[str, Guarded]) -> None:
        call(driver.cuStreamSynchronize, self._stream)
        for each in operands.values():
            call(driver.cuMemcpyDtoH, each.memory.ctypes.data, self._copies[each], each.memory.size)

    def timer(self, launch: Callable[[], object], sample_seconds: float, timing: Timing) -> GpuTimer:
        return GpuTimer(self._clock, [launch], sample_seconds, timing)

    def _flush_l2(self) -> None:
        call(driver.cuMemsetD8Async, self._flush_memory, 0, self._flush_bytes, self._stream)

    def close(self) -> None:
        driver.cuStreamSynchronize(self._stream)
        self._clock.close()
        self._memory.close()
        driver.cuStreamDestroy(self._stream)
