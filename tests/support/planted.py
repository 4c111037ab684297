"""A space of plain kernels, all but one with a fault planted in it."""

from contextlib import ExitStack

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from metasched.codegen.parameters import with_pointer_parameters
from metasched.spaces import Program, Sketch, Space

FAULTS = [
    "none",
    "zeros",
    "edge element",
    "last k",
    "unwritten element",
    "past the end",
    "fp16 sums",
    "endless loop",
    "illegal address",
    "no build",
]


class Planted(Space):
    """For dense float32 `nn` workloads with M up to 1024."""

    name = "planted"

    def __init__(self, faults=FAULTS):
        self.faults = faults

    def share(self, workload, target):
        return 1

    def sketches(self, workload, target):
        return [Sketch({}, {"fault": {FAULTS.index(fault): 1 for fault in self.faults}})]

    def lower(self, workload, target, decisions, name):
        fault, (m, n, k) = FAULTS[decisions["fault"]], (workload.m, workload.n, workload.k)
        if fault == "no build":
            raise RuntimeError("planted build failure")
        kind = "float16" if fault == "fp16 sums" else "float32"
        with IRBuilder() as builder, T.prim_func(s_tir=True), ExitStack() as scopes:
            a, b, c = (T.arg(x, T.buffer((2**30,), "float32", align=4, layout=None)) for x in "abc")
            if target.kind == "cuda":
                j = scopes.enter_context(T.launch_thread("blockIdx.x", n))
                i = scopes.enter_context(T.launch_thread("threadIdx.x", m))
            else:
                i, j = scopes.enter_context(T.grid(m, n))
            total = T.alloc_buffer((1,), "float32", scope="local", layout=None)
            T.buffer_store(total, tirx.const(0, "float32"), [0])
            with T.serial(0 if fault == "zeros" else k - (fault == "last k")) as r:
                T.buffer_store(
                    total, (total[0] + a[i * k + r] * b[r * n + j]).astype(kind).astype("float32"), [0]
                )
            with T.If(i * n + j < m * n - (fault == "unwritten element")), T.Then():
                T.buffer_store(c, total[0], [i * n + j])
            with T.If(i * n + j == m * n - 1), T.Then():
                T.evaluate(0)
                if fault == "edge element":
                    T.buffer_store(c, total[0] + 1, [m * n - 1])
                if fault == "past the end":
                    T.buffer_store(c, total[0], [m * n])
                if fault == "illegal address":
                    T.buffer_store(c, total[0], [tirx.const(2**44, "int64") + i])
                if fault == "endless loop":
                    with T.While(a[0] < 1e30):
                        T.evaluate(
                            tirx.call_extern(
                                "int64" if target.kind == "cuda" else "int32",
                                "clock64" if target.kind == "cuda" else "sched_yield",
                            )
                        )
        return Program({name: with_pointer_parameters(builder.get())})


class Copies(Planted):
    """The sound kernel many times over, for runs that need many cheap trials."""

    def __init__(self, copies, faults=("none",)):
        super().__init__(faults)
        self.copies = copies

    def sketches(self, workload, target):
        counts = {FAULTS.index(fault): self.copies if fault == "none" else 1 for fault in self.faults}
        return [Sketch({"fault": fault}, {"copy": dict.fromkeys(range(n), 1)}) for fault, n in counts.items()]
