"""Where a CPU harness keeps its operands."""

import numpy as np

from metasched.baselines.numpy_matmul import array_at
from metasched.measure.cases import GUARD_BYTES, INPUT_POISON, POISON
from metasched.workload import Operand

_LINE_BYTES = 64
NUMPY_OFFSET = 16  # where NumPy's own large arrays start in a cache line
PAST_CACHES_BYTES, MOST_COPIES = 96 << 20, 48  # some cores share an L3 of 32 MiB or so


class Guarded:
    """An operand in poisoned memory, `offset` bytes into a cache line."""

    def __init__(self, operand: Operand, offset: int) -> None:
        self.memory = np.full(operand.span_bytes + 2 * GUARD_BYTES + _LINE_BYTES, POISON, np.uint8)
        if not operand.written:
            self.memory[: self.memory.size // 2 * 2].view(np.uint16)[:] = INPUT_POISON
        first = self.memory.ctypes.data + GUARD_BYTES
        self.address = first + (offset - first) % _LINE_BYTES
        self.array = array_at(self.address, operand)
