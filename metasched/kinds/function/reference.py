"""What the unscheduled function gives on the CPU, and how far a kernel may stray from it.

Any order of a sum is right, so no fixed tolerance fits every function. The function is therefore also run
in float64, and on slightly shaken inputs. A kernel may be off by a few times what those runs differ by.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm

from metasched.compiler.llvm import compile_for_cpu
from metasched.errors import TuningError
from metasched.hardware import host_cpu, usable_cpus
from metasched.kinds.function.accesses import find_all, operator_name
from metasched.kinds.function.compiling import taking_addresses
from metasched.kinds.function.guarded import Guarded
from metasched.kinds.function.inputs import EXACT, Inputs
from metasched.kinds.function.ir_json import edited
from metasched.kinds.function.wrapping import prim_func
from metasched.measure.cases import Case
from metasched.runtime.cpu import CpuExecutable
from metasched.spaces.base import Program
from metasched.workload import DTYPES, Function
from metasched.workload.function import Parameter

_NOISE_MARGIN = 8  # times the unscheduled function's own usual error
_ROUNDINGS = {2: 2, 4: 16, 8: 16}  # by bytes: devices differ that much in functions such as exp
_FEW_ELEMENTS = 64  # too few to tell the usual error from
# These depend on the bits of a type, or name it.
_TYPE_BOUND_CALLS = {"reinterpret", "call_pure_extern", "call_llvm_pure_intrin", "nextafter"}


@dataclass(frozen=True)
class Expected:
    """One output, flat. Where `values` still holds the poison, the function writes nothing."""

    values: Any
    tolerance: Any  # for each element; infinite where rounding decides between far-apart results


class _Program:
    def __init__(self, function: Any, workload: Function, parameters: Sequence[Parameter]) -> None:
        self._slots, self._parameters, cpu = workload.slots, parameters, host_cpu()
        artifact = compile_for_cpu(Program({"reference": taking_addresses(function, self._slots)}), cpu)
        self._executable = CpuExecutable(artifact, self._slots, replace(cpu, cores=1))

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        memory = [Guarded(each, values) for each, values in zip(self._parameters, inputs, strict=True)]
        self._executable.bind({slot: each.address for slot, each in zip(self._slots, memory, strict=True)})()
        for parameter, each in zip(self._parameters, memory, strict=True):
            if each.stray_bytes():
                raise TuningError(
                    f"the unscheduled function writes outside {parameter.name}; fix its indices"
                )
        return [each.array for each in memory if each.parameter.written]


class Reference:
    def __init__(self, workload: Function, inputs: Inputs) -> None:
        self._workload, self._inputs = workload, inputs
        function, parameters = prim_func(workload), workload.parameters
        self._plain = self._wide = _Program(function, workload, parameters)
        types = [str(access.buffer.dtype) for access in inputs.body.accesses]
        types += [str(cast.ty.dtype) for cast in find_all(function.body, tvm.tirx.Cast)]
        floats = [DTYPES[name] for name in types if name in DTYPES and DTYPES[name].is_float]
        self._epsilon = max((each.epsilon for each in floats), default=0.0)
        calls = {operator_name(call) for call in find_all(function.body, tvm.ir.Call)}
        if self._epsilon > DTYPES["float64"].epsilon and not calls & _TYPE_BOUND_CALLS:
            wide = [replace(each, dtype="float64") if each.is_float else each for each in parameters]
            self._wide = _Program(edited(function, "ir.PrimType", _widen), workload, wide)

    def expected(self, case: Case, values: list[Any]) -> list[Expected]:
        """For each output."""
        with ThreadPoolExecutor(min(usable_cpus(), 4)) as threads, np.errstate(all="ignore"):
            plain, wide = threads.map(lambda program: program.run(values), (self._plain, self._wide))
            pairs = list(zip(plain, wide, strict=True))
            exact = case is EXACT and not any(distance(*pair).any() for pair in pairs)
            shaken = [] if exact else list(threads.map(self._wide.run, self._shaken(case, values)))
            return [
                Expected(own, _tolerance(output, own, better, [run[place] for run in shaken]))
                for place, (output, (own, better)) in enumerate(
                    zip(self._workload.outputs, pairs, strict=True)
                )
            ]

    def _shaken(self, case: Case, values: list[Any]) -> list[list[Any]]:
        """In opposite pairs, so that a result on the brink of a step falls over it in one of the two."""
        few = min(output.elements for output in self._workload.outputs) < _FEW_ELEMENTS
        pairs = 4 if few else 2 if self._inputs.magnifies or self._wide is self._plain else 0
        # About what the roundings of the longest sum add up to.
        size = min(4 * self._epsilon * math.sqrt(self._inputs.body.longest_reduction), 1 / 16)
        random, parameters, shaken = np.random.default_rng([case.seed, 1]), self._workload.parameters, []
        for _ in range(pairs if size else 0):
            steps = [
                random.uniform(-size, size, each.elements) if each.is_float and old is not None else None
                for each, old in zip(parameters, values, strict=True)
            ]
            shaken += [
                [
                    old if step is None else old.astype(np.float64) * (1 + sign * step)
                    for old, step in zip(values, steps, strict=True)
                ]
                for sign in (-1, 1)
            ]
        return shaken


def _widen(fields: dict[str, Any]) -> None:
    if fields["dtype"] in ("float16", "bfloat16", "float32"):
        fields["dtype"] = "float64"


def distance(first: Any, second: Any) -> Any:
    """0 between two NaNs or equal infinities, and infinite between one of them and anything else."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    alike = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(alike, 0, np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf))


def _tolerance(output: Parameter, own: Any, better: Any, shaken: list[Any]) -> Any:
    error, movement = distance(own, better), np.zeros(own.shape)
    for run in shaken:
        movement = np.maximum(movement, distance(run, better))
    if not output.is_float:
        return np.where(error + movement > 0, np.inf, 0)
    seen = error[np.isfinite(error) & (error > 0)]
    usual = np.quantile(seen, 0.9) if seen.size else 0
    dtype, size = DTYPES[output.dtype], np.nan_to_num(np.abs(own.astype(np.float64)), nan=0, posinf=0)
    return _NOISE_MARGIN * usual + 2 * (error + movement) + _ROUNDINGS[dtype.size] * dtype.epsilon * size
