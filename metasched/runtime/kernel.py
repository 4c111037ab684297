"""A tuned kernel as users call it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from metasched.errors import InputError
from metasched.records import Record
from metasched.runtime.arrays import Arrays, arrays_like, check_reachable, mark_written
from metasched.runtime.artifact import ROWS, WORKSPACE
from metasched.runtime.executable import Executable
from metasched.runtime.fitting import fits, usable_input, usable_output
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
        self.executable = executable
        # Encoding tensor maps costs more than a launch, and programs reuse their addresses.
        self.bound = functools.lru_cache(maxsize=1024)(self._bind)
        self._at = functools.lru_cache(maxsize=4096)(workload.at)

    def _bind(self, names: tuple[str, ...], stream: int, *values: int) -> Callable[[], object]:
        return self.executable.bind(dict(zip(names, values, strict=True)), stream)

    def __repr__(self) -> str:
        return f"<Kernel {self.name} on {self.target}>"

    def __call__(self, a: Any, b: Any, out: Any = None, **operands: Any) -> Any:
        arrays = arrays_like(a)
        check_reachable(arrays, self.target)
        if out is None and self.workload.accumulate:
            raise InputError("this kernel adds to its output; pass that as out=")

        workload, given = self._for_rows_of(a), {"a": a, "b": b, **self._epilogue_operands(arrays, operands)}
        usable = {name: usable_input(arrays, workload, name, array) for name, array in given.items()}
        c = usable_output(arrays, workload, out, usable)
        addresses = {name: arrays.address(array) for name, array in {**usable, "c": c}.items()}
        self._run(arrays, workload, addresses | {ROWS: workload.m})
        if out is not None and c is not out:
            arrays.copy(out, c)
        elif out is not None:
            mark_written(out)
        return c if out is None else out

    def takes_in_place(self, inputs: Mapping[str, Any]) -> bool:
        """Whether a call with these inputs, by name, copies none of them."""
        arrays, workload = arrays_like(inputs["a"]), self._for_rows_of(inputs["a"])
        return all(fits(arrays, workload, name, array) for name, array in inputs.items())

    def _for_rows_of(self, a: Any) -> Matmul:
        workload = self.workload
        if not workload.min_m:
            return workload
        if not workload.min_m <= (m := a.shape[-2] if a.ndim > 1 else 1) <= workload.m:
            raise InputError(f"a has {m} rows, and this kernel takes {workload.min_m} to {workload.m}")
        return self._at(m)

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

    def _run(self, arrays: Arrays, workload: Matmul, addresses: dict[str, int]) -> None:
        if self.target.kind == "cpu":
            self.executable.bind(addresses, arrays.stream())()
            return
        from metasched.runtime.cuda_driver import on_gpu

        with on_gpu(self.target.index):
            if arrays.gpu is None:
                self._run_on_host_arrays(workload, addresses)
                return
            if size := self.executable.workspace_bytes:
                # PyTorch's allocator knows about streams and graphs, so each call may take its own.
                workspace = arrays.allocate(Operand(WORKSPACE, DTYPES["int8"], 1, 1, size, size, size, 1))
                addresses[WORKSPACE] = arrays.address(workspace)
            self.bound(tuple(addresses), arrays.stream(), *addresses.values())()

    def _run_on_host_arrays(self, workload: Matmul, host: Mapping[str, int]) -> None:
        from metasched.runtime.host_arrays import run_on_host_arrays

        sizes, c = {name: each.span_bytes for name, each in workload.operands.items()}, workload.operands["c"]
        # What lies between the rows of C comes back with them, so it must go there first.
        unread = [] if workload.accumulate or c.span_bytes != c.data_bytes else ["c"]
        run_on_host_arrays(self.executable, host, sizes, written=["c"], unread=unread)
