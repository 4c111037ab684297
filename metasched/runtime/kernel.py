"""A tuned kernel as users call it."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from metasched.errors import InputError
from metasched.records import Record
from metasched.runtime.arrays import Arrays, TorchArrays, arrays_like, check_reachable, mark_written
from metasched.runtime.artifact import WORKSPACE, Artifact
from metasched.runtime.executable import Executable, load_executable, on_device
from metasched.runtime.fitting import (
    by_operand,
    extents_of,
    fits,
    is_number,
    number_in_memory,
    usable_operands,
)
from metasched.target import Target
from metasched.workload import DTYPES, Operand, OperandRole, Workload

if TYPE_CHECKING:
    from metasched.runtime.repeats import Repeats


class Kernel:
    """`kernel(*inputs, out=None, **further_operands)` returns the output, or a tuple of several.

    Operands are passed as they are stored, and outputs may also follow in their places, as in TVM. Those
    whose strides or alignment differ from the workload's, or that overlap an output, are copied. CUDA tensors
    are used on the current stream, and can be captured in a graph; NumPy arrays go to the GPU and back.
    """

    def __init__(
        self,
        workload: Workload,
        target: Target,
        executable: Executable,
        record: Record | None,
        source: str | None,
    ) -> None:
        self.workload, self.target, self.name = workload, target, executable.name
        self.record, self.source = record, source  # None for the vendor library
        self.executable = executable
        self._index_limits: Mapping[str, int] = {}
        self._repeats: Repeats | None = None  # made at the first call on tensors, since it imports PyTorch
        # Encoding tensor maps costs more than a launch, and programs reuse their addresses.
        self.bound = functools.lru_cache(maxsize=1024)(self._bind)
        self._with_extents = functools.lru_cache(maxsize=4096)(
            lambda *items: workload.with_extents(dict(items))
        )

    @classmethod
    def from_artifact(
        cls, workload: Workload, target: Target, artifact: Artifact, record: Record | None = None
    ) -> Self:
        """The code is never unloaded, because a CUDA graph may outlive the `Kernel` that it captured."""
        with on_device(target):
            kernel = cls(
                workload, target, load_executable(artifact, workload, target), record, artifact.source
            )
        kernel._index_limits = artifact.index_limits
        return kernel

    def _bind(self, names: tuple[str, ...], stream: int, *values: int) -> Callable[[], object]:
        return self.executable.bind(dict(zip(names, values, strict=True)), stream)

    def __repr__(self) -> str:
        return f"<Kernel {self.name} on {self.target}>"

    def __call__(self, *arguments: Any, out: Any = None, **operands: Any) -> Any:
        values = (*arguments, *operands.values())
        if out is None and self._repeats and (result := self._repeats(values, tuple(operands))) is not None:
            return result
        signature, given = self.workload.operands, by_operand(self.workload, arguments, out, operands)
        numbers = [name for name, value in given.items() if is_number(signature[name], value)]
        tensors = (value for name, value in given.items() if name not in numbers and value is not None)
        arrays = arrays_like(next(tensors, np.empty(0)))
        check_reachable(arrays, self.target)
        given |= {name: number_in_memory(arrays, signature[name], given[name]) for name in numbers}

        extents = extents_of(self.workload, arrays, given)
        workload = self._with_extents(*extents.items())
        usable = usable_operands(arrays, workload, given)
        if arrays.gpu is None:  # reading a GPU's indices would stall its stream
            self._check_indices(usable)
        self._run(arrays, workload, {name: arrays.address(array) for name, array in usable.items()} | extents)
        if out is None and isinstance(arrays, TorchArrays) and not numbers and not self._index_limits:
            from metasched.runtime.repeats import Repeats

            self._repeats = self._repeats or Repeats(self._run)
            self._repeats.remember(values, tuple(operands), arrays, workload, extents, usable)

        results = []
        for name in (name for name, operand in signature.items() if operand.written):
            if given[name] is usable[name]:
                mark_written(given[name])
            elif given[name] is not None:
                arrays.copy(given[name], usable[name])
            results.append(usable[name] if given[name] is None else given[name])
        return results[0] if len(results) == 1 else tuple(results)

    def takes_in_place(self, inputs: Mapping[str, Any]) -> bool:
        """Whether a call with these inputs, by name, copies none of them."""
        arrays = arrays_like(next(iter(inputs.values())))
        operands = self._with_extents(*extents_of(self.workload, arrays, inputs).items()).operands
        labelled = {each.label: each for each in operands.values()} | operands
        return all(fits(arrays, labelled[name], array) for name, array in inputs.items())

    def _check_indices(self, usable: Mapping[str, Any]) -> None:
        for name, limit in self._index_limits.items():
            values = np.asarray(usable[name])
            least, greatest = int(values.min()), int(values.max())
            if least < 0 or greatest > limit:
                label, index = self.workload.operands[name].label, least if least < 0 else greatest
                raise InputError(f"{label} holds the index {index}, and this kernel takes 0 to {limit}")

    def _run(self, arrays: Arrays, workload: Workload, addresses: dict[str, int]) -> None:
        if self.target.kind == "cpu":
            self.executable.bind(addresses, arrays.stream())()
            return
        with on_device(self.target):
            if arrays.gpu is None:
                self._run_on_host_arrays(workload, addresses)
                return
            if size := self.executable.workspace_bytes:
                # PyTorch's allocator knows about streams and graphs, so each call may take its own.
                workspace = arrays.allocate(Operand.dense(WORKSPACE, DTYPES["int8"], (size,)))
                addresses[WORKSPACE] = arrays.address(workspace)
            self.bound(tuple(addresses), arrays.stream(), *addresses.values())()

    def _run_on_host_arrays(self, workload: Workload, host: Mapping[str, int]) -> None:
        from metasched.runtime.cuda_driver import DeviceMemory, copy_to_device, copy_to_host

        operands = workload.operands.values()
        with DeviceMemory() as memory:
            device = {each.name: memory.allocate(each.span_bytes) for each in operands}
            device[WORKSPACE] = memory.allocate(self.executable.workspace_bytes)
            for each in operands:
                # What the kernel does not write of an output comes back with it, so it must go there first.
                gaps = each.partly_written or each.span_bytes != each.data_bytes
                if each.role is not OperandRole.OUTPUT or gaps:
                    copy_to_device(device[each.name], host[each.name], each.span_bytes)
            self.executable.bind({**host, **device})()
            for each in operands:
                if each.written:
                    copy_to_host(host[each.name], device[each.name], each.span_bytes)
