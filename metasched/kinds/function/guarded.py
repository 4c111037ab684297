"""A parameter in host memory, between two poisoned guard bands."""

from typing import Any

import numpy as np

from metasched.measure.cases import GUARD_BYTES, POISON
from metasched.workload.function import Parameter

_LINE_BYTES = 64
# Another value than around outputs, or a copy that ran past the end of both would leave no mark.
_AROUND_INPUTS = POISON - 1


class Guarded:
    """`memory` starts on a cache line, and the flat `array` `offset` bytes into one. No values: poison."""

    def __init__(self, parameter: Parameter, values: Any, offset: int = 0) -> None:
        self.parameter, self.start = parameter, GUARD_BYTES + offset
        self._end = self.start + parameter.byte_count
        self._poison = POISON if parameter.written else _AROUND_INPUTS
        block = np.full(self._end + GUARD_BYTES + _LINE_BYTES, self._poison, np.uint8)
        self.memory = block[-block.ctypes.data % _LINE_BYTES :][: self._end + GUARD_BYTES]
        self.address = self.memory.ctypes.data + self.start
        # As bytes, a bool shows its poison.
        dtype = np.uint8 if parameter.dtype == "bool" else parameter.numpy
        self.array = self.memory[self.start : self._end].view(dtype)
        if values is not None:
            self.array[...] = values

    def reset(self, values: Any) -> None:
        self.memory[: self.start] = self.memory[self._end :] = self._poison
        self.array[...] = values

    def stray_bytes(self) -> int:
        bands = self.memory[: self.start], self.memory[self._end :]
        return sum(int(np.count_nonzero(band != self._poison)) for band in bands)
