"""Repeats a kernel's call on tensors like ones that it has taken, with little left to check.

A product that streams its weights empties the CPU's caches, and the full checks then take over 100 µs.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from metasched.runtime import torch_state
from metasched.runtime.arrays import Arrays
from metasched.runtime.artifact import GPU_ALIGNMENT
from metasched.workload import Workload

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MOST_REMEMBERED = 4096

Run = Callable[[Arrays, Workload, dict[str, int]], None]


@dataclass(frozen=True, slots=True)
class _Call:
    inputs: list[tuple[str, int]]  # each one's name, and the alignment that it needs
    output: str
    allocate: Callable[[], Any]
    extents: Mapping[str, int]
    run: Callable[[dict[str, int]], None]


def _described(values: Sequence[Any], keywords: Sequence[str]) -> tuple[Hashable, list[Any]]:
    """All that the checks depend on but addresses, and the tensors. None for what needs the checks."""
    key, tensors = list[Any](keywords), []
    for value in values:
        if type(value) not in _PLAIN:
            key.append(packing := getattr(value, "packing", None))
            if packing is None or type(value := value.data) not in _PLAIN:
                return None, []
        if value.layout is not torch.strided or value.is_nested or torch_state.disguised(value):
            return None, []
        key += value.shape, value.stride(), value.dtype, value.device
        tensors.append(value)
    return tuple(key), tensors


class Repeats:
    def __init__(self, run: Run) -> None:
        self._run, self._calls = run, dict[Hashable, _Call]()

    def remember(
        self,
        values: Sequence[Any],
        keywords: Sequence[str],
        arrays: Arrays,
        workload: Workload,
        extents: Mapping[str, int],
        usable: Mapping[str, Any],
    ) -> None:
        """After a call that made its own output. It is kept if the kernel took each input where it lay."""
        outputs = [each for each in workload.operands.values() if each.written]
        if len(outputs) > 1 or outputs[0].partly_written or torch_state.watched():
            return
        key, tensors = _described(values, keywords)
        # The same tensor may be passed twice, which says nothing of a later call.
        names = {id(array): name for name, array in usable.items() if name != outputs[0].name}
        if key is None or len(tensors) != len(usable) - 1 or sorted(names) != sorted(map(id, tensors)):
            return
        if len(self._calls) >= _MOST_REMEMBERED:
            self._calls.clear()
        self._calls[key] = _Call(
            [(names[id(each)], GPU_ALIGNMENT if each.is_cuda else each.element_size()) for each in tensors],
            outputs[0].name,
            partial(arrays.allocate, outputs[0]),
            extents,
            partial(self._run, arrays, workload),
        )

    def __call__(self, values: Sequence[Any], keywords: Sequence[str]) -> Any:
        """The result, or None if nothing was done."""
        if torch_state.watched():
            return None
        key, tensors = _described(values, keywords)
        if (call := self._calls.get(key)) is None:
            return None
        addresses = {}
        for (name, alignment), tensor in zip(call.inputs, tensors, strict=True):
            addresses[name] = address = tensor.data_ptr()
            if not address or address % alignment:
                return None
        result = call.allocate()
        addresses[call.output] = result.data_ptr()
        call.run({**addresses, **call.extents})
        return result
