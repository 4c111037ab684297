"""A tuned kernel as users call it."""

import functools
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from metasched.errors import InputError
from metasched.records import Record
from metasched.runtime.arrays import Arrays, arrays_like
from metasched.runtime.artifact import GPU_ALIGNMENT, WORKSPACE
from metasched.runtime.executable import Executable
from metasched.target import Target
from metasched.workload import DTYPES, Matmul, Operand


class Kernel:
    """`kernel(a, b, out=None, **epilogue_operands)`, with the operands as they are stored.

    Operands whose strides or alignment differ from the workload's are copied. CUDA tensors are used on
    the current stream, and can be captured in a graph; NumPy arrays go to the GPU and back.
    """

    def __init__(
        self,
        workload: Matmul,
        target: Target,
        executable: Executable,
        record: Record | None,
        source: str | None,
    ) -> None:
        self.workload, self.target, self.name = workload, target, executable.name
        self.record, self.source = record, source  # None for the vendor library
        self._executable = executable
        # Encoding tensor maps costs more than a launch, and programs reuse their addresses.
        self._bound = functools.lru_cache(maxsize=256)(lambda at, stream: executable.bind(dict(at), stream))

    def __repr__(self) -> str:
        return f"<Kernel {self.name} on {self.target}>"

    def __call__(self, a: Any, b: Any, out: Any = None, **operands: Any) -> Any:
        arrays = arrays_like(a)
        if arrays.gpu is not None and (self.target.kind, self.target.index) != ("cuda", arrays.gpu):
            raise InputError(f"the operands are on cuda:{arrays.gpu}; load the kernel with that target")
        if arrays.gpu is None and self.target.kind == "cuda" and not isinstance(a, np.ndarray):
            raise InputError(f"the tensors are on the CPU, and this kernel runs on cuda:{self.target.index}")
        if out is None and self.workload.accumulate:
            raise InputError("this kernel adds to its output; pass that as out=")

        given = {"a": a, "b": b, **self._epilogue_operands(arrays, operands)}
        usable = {name: self._input(arrays, name, array) for name, array in given.items()}
        c = self._output(arrays, out, usable)
        self._run(arrays, {name: arrays.address(array) for name, array in {**usable, "c": c}.items()})
        if out is not None and c is not out:
            arrays.copy(out, c)
        return c if out is None else out

    def _epilogue_operands(self, arrays: Arrays, given: Mapping[str, Any]) -> dict[str, Any]:
        wanted = {each.name: each for each in self.workload.epilogue_operands if each.name != "c"}
        found = dict(given)
        for name, operand in wanted.items():
            if operand.rank == 0 and isinstance(value := found.get(name, 1.0), int | float | np.generic):
                found[name] = arrays.allocate(operand)
                found[name][...] = float(value)
        if found.keys() != wanted.keys():
            raise InputError(
                f"this kernel's epilogue takes {', '.join(f'{name}=' for name in wanted) or 'no operands'}, "
                f"and was given {', '.join(f'{name}=' for name in given) or 'none'}"
            )
        return found

    def _check(self, arrays: Arrays, name: str, array: Any, operand: Operand) -> bool:
        """Whether the kernel can use `array` where it lies."""
        arrays.check(name, array, operand)
        shape = (1,) * (3 - array.ndim) + tuple(array.shape)
        strides = (0,) * (3 - array.ndim) + arrays.byte_strides(array)
        if shape != operand.extents and (operand.stride or shape != (1, *operand.extents[1:])):
            hint = (
                ", as it is stored transposed"
                if name in ("a", "b") and self.workload.transposed(name)
                else ""
            )
            raise InputError(
                f"{name} has shape {tuple(array.shape)}, and this kernel takes {operand.shape}{hint}"
            )
        alignment = operand.dtype.size if arrays.gpu is None else GPU_ALIGNMENT
        return arrays.address(array) % alignment == 0 and all(
            extent == 1 or found == wanted * operand.dtype.size
            for extent, found, wanted in zip(shape, strides, operand.strides, strict=True)
        )

    def _input(self, arrays: Arrays, name: str, array: Any) -> Any:
        operand = self.workload.operands[name]
        if self._check(arrays, name, array, operand):
            return array
        if operand.overlaps_itself:
            # Its matrices share memory, so a copy is faithful only if the caller's share it in the same way.
            stacked = array.ndim == 3 and array.shape[0] > 1
            if operand.stride or (stacked and arrays.byte_strides(array)[0]):
                raise InputError(f"{name} must be aligned and have the batch stride {operand.stride}")
            operand, array = replace(operand, batch=1, rank=2), array[0] if stacked else array
        copy = arrays.allocate(operand)
        arrays.copy(copy, array)
        return copy

    def _output(self, arrays: Arrays, out: Any, inputs: Mapping[str, Any]) -> Any:
        operands, c = self.workload.operands, self.workload.operands["c"]
        if out is not None and self._check(arrays, "out", out, c):
            start = arrays.address(out)
            distances = ((arrays.address(array) - start, operands[name]) for name, array in inputs.items())
            if not any(-operand.span_bytes < distance < c.span_bytes for distance, operand in distances):
                return out
        fresh = arrays.allocate(c)
        if self.workload.accumulate:
            arrays.copy(fresh, out)
        return fresh

    def _run(self, arrays: Arrays, addresses: dict[str, int]) -> None:
        if self.target.kind == "cpu":
            self._executable.bind(addresses)()
            return
        from metasched.runtime.cuda_driver import on_gpu

        with on_gpu(self.target.index):
            if arrays.gpu is None:
                self._run_on_host_arrays(addresses)
                return
            if size := self._executable.workspace_bytes:
                # PyTorch's allocator knows about streams and graphs, so each call may take its own.
                workspace = arrays.allocate(Operand(WORKSPACE, DTYPES["int8"], 1, 1, size, size, size, 1))
                addresses[WORKSPACE] = arrays.address(workspace)
            self._bound(tuple(addresses.items()), arrays.stream())()

    def _run_on_host_arrays(self, host: Mapping[str, int]) -> None:
        from cuda.bindings import driver

        from metasched.runtime.cuda_driver import DeviceMemory, call

        operands, c = self.workload.operands, self.workload.operands["c"]
        with closing(DeviceMemory()) as memory:
            device = {name: memory.allocate(operand.span_bytes) for name, operand in operands.items()}
            device[WORKSPACE] = memory.allocate(self._executable.workspace_bytes)
            for name, operand in operands.items():
                # What lies between the rows of C comes back with them, so it must go there first.
                if name != "c" or self.workload.accumulate or c.span_bytes != c.data_bytes:
                    call(driver.cuMemcpyHtoD, device[name], host[name], operand.span_bytes)
            self._executable.bind(device)()
            call(driver.cuMemcpyDtoH, host["c"], device["c"], c.span_bytes)
