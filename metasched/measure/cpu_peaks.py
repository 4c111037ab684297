"""Measures the most that this CPU can multiply, and read from memory, on all its threads."""

import timeit
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from metasched.codegen.parameters import with_pointer_parameters
from metasched.compiler.llvm import compile_for_cpu
from metasched.runtime.cpu import CpuExecutable
from metasched.spaces import Program
from metasched.target import Target

_CHAINS = 12  # independent sums, enough to hide the latency of a multiply-add
_MULTIPLY_STEPS = 2_000_000
_STREAMED_BYTES = 1 << 30  # past any cache


class CpuPeaks:
    def __init__(self, target: Target) -> None:
        self._target, self._lanes = target, target.vector_bytes // 4

    def measure(self) -> tuple[float, float]:
        """Vector multiply-adds a second of one core, and bytes a second of all."""
        step_bytes = self._target.cores * _CHAINS * self._target.vector_bytes
        steps = _STREAMED_BYTES // step_bytes
        data = np.ones(steps * step_bytes // 4, np.float32)
        multiplying = self._seconds(data, _MULTIPLY_STEPS, lambda total, _: total * 0.5 + 0.5)
        reading = self._seconds(data, steps, lambda total, element: total + element)
        return _MULTIPLY_STEPS * _CHAINS / multiplying, steps * step_bytes / reading

    @contextmanager
    def _lanes_of_all_chains(self) -> Iterator[Any]:
        with T.unroll(_CHAINS) as chain, T.vectorized(self._lanes) as lane:
            yield chain * self._lanes + lane

    def _seconds(self, data: Any, steps: int, update: Callable[[Any, Any], Any]) -> float:
        width, cores = _CHAINS * self._lanes, self._target.cores
        with IRBuilder() as builder, T.prim_func(s_tir=True):
            memory = T.arg("memory", T.buffer((data.size,), "float32", align=4, layout=None))
            with T.parallel(cores) as core:
                totals = T.alloc_buffer((width,), "float32", layout=None)
                with self._lanes_of_all_chains() as lane:
                    T.buffer_store(totals, memory[lane], [lane])
                with T.serial(steps) as step, self._lanes_of_all_chains() as lane:
                    element = memory[(core * steps + step) * width + lane]
                    T.buffer_store(totals, update(totals[lane], element), [lane])
                with self._lanes_of_all_chains() as lane:  # or the compiler would drop the work
                    T.buffer_store(memory, tirx.min(totals[lane], 1.0), [core * width + lane])
        artifact = compile_for_cpu(Program({"peak": with_pointer_parameters(builder.get())}), self._target)
        with closing(CpuExecutable(artifact, ["memory"], self._target)) as executable:
            return min(timeit.repeat(executable.bind({"memory": data.ctypes.data}), number=1, repeat=12))
