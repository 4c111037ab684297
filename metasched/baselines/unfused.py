"""A product with a norm or a gate as a compiler runs it on a GPU: a norm kernel, then the library."""

import math
from collections.abc import Callable, Mapping
from ctypes import c_double, c_int, c_int64, c_void_p
from functools import partial

from metasched.baselines.cuda_c import support_cubin
from metasched.integers import round_up
from metasched.runtime.artifact import ROWS, WORKSPACE
from metasched.runtime.cuda_driver import CudaModule
from metasched.runtime.executable import Executable
from metasched.target import Target
from metasched.workload import Matmul
from metasched.workload.fusions import unfused_products

_THREADS = 512


class Unfused:
    """`load` opens the library on a plain product. What passes between the calls lies in the workspace."""

    def __init__(self, workload: Matmul, target: Target, load: Callable[[Matmul], Executable]) -> None:
        up, self._plain = unfused_products(workload)
        self._workload, self._last, self._up = workload, load(self._plain), load(up) if up else None
        self.name = self._last.name
        self._a_at = round_up(max(each.workspace_bytes for each in (self._last, self._up) if each), 256)
        self._up_at = self._a_at + round_up(workload.operands["a"].data_bytes, 256) * bool(workload.norm)
        self.workspace_bytes = self._up_at + (up.operands["c"].span_bytes if up else 0)
        self._vector = math.gcd(16 // workload.in_type.size, workload.k, workload.operands["a"].pitch)
        self._norm = None
        if workload.norm:
            cubin = support_cubin("baselines/rms_norm.cu", workload, (), target.arch, VECTOR=self._vector)
            self._norm = CudaModule(cubin)

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], object]:
        workload, at = self._workload, dict(addresses)
        calls: list[Callable[[], object]] = []
        if self._norm and workload.norm:
            at["a"] = addresses[WORKSPACE] + self._a_at
            arguments = (
                *(c_void_p(addresses["a"]), c_int64(workload.operands["a"].pitch // self._vector)),
                *(c_void_p(addresses["norm"]), c_void_p(at["a"])),
                *(c_int(workload.k // self._vector), c_double(workload.norm)),
            )
            rows = addresses[ROWS] if workload.min_m else workload.m
            calls.append(partial(self._norm.launch, "rms_norm", rows, _THREADS, stream, *arguments))
        if self._up:
            result = addresses[WORKSPACE] + self._up_at
            twins = {"b": at["up"], "scale_b": at.get("scale_up", 0), "c": result}
            calls.append(self._up.bind(at | twins, stream))
            moved = [result, *(at[each.name] for each in workload.epilogue_operands)]
            at |= zip((each.name for each in self._plain.epilogue_operands), moved, strict=True)
        calls.append(self._last.bind(at, stream))
        return lambda: [call() for call in calls]

    def close(self) -> None:
        for each in (self._last, self._up, self._norm):
            if each:
                each.close()
