"""Where a CPU harness keeps its operands."""

from typing import Any

import numpy as np

from metasched.baselines.numpy_matmul import array_at
from metasched.measure.cases import GUARD_BYTES, INPUT_POISON, POISON
from metasched.records import Timing
from metasched.workload import Operand

_LINE_BYTES = 64
NUMPY_OFFSET = 16  # where NumPy's own large arrays start in a cache line
PAST_CACHES_BYTES, MOST_COPIES = 96 << 20, 48  # some cores share an L3 of 32 MiB or so


def _allocate(byte_count: int, in_torch: bool) -> Any:
    """NumPy asks for huge pages and PyTorch does not, which changes a kernel's speed."""
    if not in_torch:
        return np.empty(byte_count, np.uint8)
    import torch

    return torch.empty(byte_count, dtype=torch.uint8).numpy()


class Guarded:
    """An operand in poisoned memory, `offset` bytes into a cache line."""

    def __init__(self, operand: Operand, offset: int, in_torch: bool = False) -> None:
        self.memory = _allocate(operand.span_bytes + 2 * GUARD_BYTES + _LINE_BYTES, in_torch)
        self.memory[...] = POISON
        if not operand.written:
            self.memory[: self.memory.size // 2 * 2].view(np.uint16)[:] = INPUT_POISON
        first = self.memory.ctypes.data + GUARD_BYTES
        self.address = first + (offset - first) % _LINE_BYTES
        self.array = array_at(self.address, operand)


def placed_for(timing: Timing, operand: Operand, values: Any = None) -> Guarded:
    """Where the timed program would have it. PyTorch's own product is a third slower at NumPy's offset."""
    in_torch = timing is Timing.AMONG_PYTORCH
    guarded = Guarded(operand, 0 if in_torch else NUMPY_OFFSET, in_torch)
    if values is not None:
        guarded.array[...] = values
    return guarded
