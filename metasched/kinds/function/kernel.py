"""A tuned TIR function as users call it."""

import numbers
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from metasched.errors import InputError
from metasched.kinds.function.executable import load_function
from metasched.kinds.function.tensors import Tensors
from metasched.records import Record
from metasched.runtime.arrays import check_reachable, mark_written
from metasched.runtime.artifact import WORKSPACE, Artifact
from metasched.target import Target
from metasched.workload import Function
from metasched.workload.function import Parameter, Use


class FunctionKernel:
    """`kernel(*inputs, out=None)` returns the output, or a tuple of several. In-place buffers are both.

    It also takes every parameter in order, as TVM does. Operands that are not dense, or that overlap an
    output, are copied. CUDA tensors are used on the current stream; NumPy arrays go to the GPU and back.
    """

    def __init__(self, workload: Function, target: Target, artifact: Artifact, record: Record | None) -> None:
        self.workload, self.target, self.name = workload, target, artifact.name
        self.record, self.source = record, artifact.source  # no record for the unscheduled function
        self._slots, self._index_limits = workload.slots, _index_limits(workload)
        with self._on_device():
            self._executable = load_function(artifact, workload, target)

    def __repr__(self) -> str:
        return f"<FunctionKernel {self.name} on {self.target}>"

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        parameters, given = self.workload.parameters, self._by_parameter(arguments, out)
        arrays = (each for p, each in zip(parameters, given, strict=True) if p.use is not Use.SCALAR)
        tensors = Tensors(next((each for each in arrays if each is not None), np.empty(0)))
        check_reachable(tensors.arrays, self.target)
        for place, parameter in enumerate(parameters):
            if parameter.use is Use.SCALAR:
                given[place] = tensors.filled(parameter, _number(parameter, given[place]))
            elif parameter.use is Use.OUTPUT and given[place] is None:
                given[place] = tensors.filled(parameter, 0)  # the function need not write all of it
            else:
                tensors.check(parameter, given[place])
        if tensors.arrays.gpu is None:
            self._check_indices(tensors, given)
        usable = self._usable(tensors, given)
        self._run(tensors, [tensors.arrays.address(each) for each in usable])
        results = []
        for parameter, original, used in zip(parameters, given, usable, strict=True):
            if parameter.written:
                if used is not original:
                    tensors.arrays.copy(original, used)
                mark_written(original)
                results.append(original)
        return results[0] if len(results) == 1 else tuple(results)

    def _by_parameter(self, arguments: Sequence[Any], out: Any) -> list[Any]:
        parameters = self.workload.parameters
        inputs = [each.name for each in parameters if each.use is not Use.OUTPUT]
        outputs = [each.name for each in parameters if each.use is Use.OUTPUT]
        if len(arguments) == len(parameters) and out is None:
            return list(arguments)
        results = [None] * len(outputs) if out is None else out if isinstance(out, tuple | list) else [out]
        if len(arguments) != len(inputs) or len(results) != len(outputs):
            raise InputError(
                f"this kernel takes ({', '.join(inputs)}), and then or as out= ({', '.join(outputs)}); "
                f"it was given {len(arguments)} argument{'s' * (len(arguments) != 1)}"
                + (f" and {len(results)} in out=" * (out is not None))
            )
        sources = {False: iter(arguments), True: iter(results)}
        return [next(sources[each.use is Use.OUTPUT]) for each in parameters]

    def _check_indices(self, tensors: Tensors, given: list[Any]) -> None:
        for place, limit in self._index_limits.items():
            least, greatest = tensors.least_and_greatest(given[place])
            if least < 0 or greatest > limit:
                name, index = self.workload.parameters[place].name, least if least < 0 else greatest
                raise InputError(f"{name} holds the index {index}, and this kernel takes 0 to {limit}")

    def _usable(self, tensors: Tensors, given: list[Any]) -> list[Any]:
        """A kernel assumes that what it writes shares no memory with any other operand."""
        parameters = self.workload.parameters
        usable = [
            a if tensors.usable(p, a) else tensors.copied(a) for p, a in zip(parameters, given, strict=True)
        ]
        starts = [tensors.arrays.address(each) for each in usable]
        for place, output in enumerate(parameters):
            if output.written and any(
                other != place and -each.byte_count < starts[other] - starts[place] < output.byte_count
                for other, each in enumerate(parameters)
            ):
                usable[place] = tensors.copied(usable[place])
        return usable

    def _on_device(self) -> AbstractContextManager[None]:
        if self.target.kind == "cpu":
            return nullcontext()
        from metasched.runtime.cuda_driver import on_gpu

        return on_gpu(self.target.index)

    def _run(self, tensors: Tensors, starts: list[int]) -> None:
        addresses = dict(zip(self._slots, starts, strict=True))
        with self._on_device():
            if self.target.kind == "cuda" and tensors.arrays.gpu is None:
                self._run_on_host_arrays(addresses)
                return
            if size := self._executable.workspace_bytes:
                workspace = tensors.filled(Parameter(WORKSPACE, "uint8", (size,), Use.OUTPUT), 0)
                addresses[WORKSPACE] = tensors.arrays.address(workspace)
            self._executable.bind(addresses, tensors.arrays.stream())()

    def _run_on_host_arrays(self, host: dict[str, int]) -> None:
        from metasched.runtime.host_arrays import run_on_host_arrays

        parameters = dict(zip(self._slots, self.workload.parameters, strict=True))
        sizes = {slot: each.byte_count for slot, each in parameters.items()}
        run_on_host_arrays(
            self._executable, host, sizes, [slot for slot in sizes if parameters[slot].written]
        )


def _number(parameter: Parameter, value: Any) -> Any:
    if parameter.is_float and isinstance(value, numbers.Real):
        return float(value)
    if not parameter.is_float and isinstance(value, numbers.Integral | np.bool_):
        limits = np.iinfo(parameter.numpy) if parameter.dtype != "bool" else None
        if limits.min <= int(value) <= limits.max if limits else int(value) in (0, 1):
            return int(value)
    raise InputError(f"{parameter.name} must be a number that fits {parameter.dtype}, not {value!r}")


def _index_limits(workload: Function) -> dict[int, int]:
    """The greatest value of each parameter that is a subscript, by its place."""
    if not any("int" in each.dtype and not each.written for each in workload.parameters):
        return {}
    from metasched.kinds.function.accesses import Body
    from metasched.kinds.function.indices import Indices
    from metasched.kinds.function.wrapping import prim_func

    function = prim_func(workload)
    bounds = Indices(function, Body(function)).required_bounds()
    return {place: bounds[each][1] for place, each in enumerate(function.params) if each in bounds}
