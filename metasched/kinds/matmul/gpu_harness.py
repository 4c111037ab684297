"""Checks kernels on a GPU, against a reference that is computed there once."""

import ctypes
import math
from contextlib import closing
from ctypes import c_double, c_int, c_int64, c_uint64, c_void_p
from typing import Any

from metasched.baselines.cuda_c import View, statements_of, support_cubin, view_array
from metasched.integers import ceil_div, round_up
from metasched.kinds.matmul.anchor import Anchor, cancelling_case, needs_anchor, not_invariant, require_right
from metasched.kinds.matmul.cases import (
    INPUTS,
    exact_case,
    first_fault,
    random_case,
    row_factors,
    shorter_workloads,
    stray_writes,
    wrong_elements,
)
from metasched.kinds.matmul.drawn_activations import drawn_activations
from metasched.kinds.matmul.drawn_weights import drawn_weights
from metasched.measure.cases import GUARD_BYTES, POISON, Case, Verdict
from metasched.measure.gpu_checking import THREADS, CheckingGpu, Findings
from metasched.measure.gpu_timer import GpuTimer
from metasched.records import Timing
from metasched.runtime.artifact import GPU_ALIGNMENT, ROWS, WORKSPACE
from metasched.runtime.cuda_driver import DeviceMemory
from metasched.runtime.executable import Executable
from metasched.target import Target
from metasched.workload import DTYPES, Matmul, Operand, OperandRole
from metasched.workload.epilogue import gate_steps

_FILES = "measure/checks.cu", "kinds/matmul/checks.cu"
_MAX_ROTATION = 128


class _Draw(ctypes.Structure):
    _fields_ = (
        ("limit", c_double),
        ("density", c_double),
        *((name, c_int) for name in ("integers", "signed", "mirror")),
    )


def _guarded_bytes(operand: Operand) -> int:
    return round_up(operand.span_bytes, 256) + 2 * GUARD_BYTES


def checks_cubin(workload: Matmul, arch: str) -> bytes:
    gate = statements_of(gate_steps(workload.gate) if workload.gate else (), {"up": "up"})
    constants: dict[str, Any] = {"POISON": POISON, "WEIGHTS": len(workload.weight_names), "GATE": gate}
    constants["NORM"] = int(bool(workload.norm))
    constants["SCALES"] = sum(each.role is OperandRole.SCALE for each in workload.operands.values())
    return support_cubin(_FILES, workload, workload.steps, arch, **constants)


class GpuHarness:
    screen_seconds, race_seconds = GpuTimer.screen_seconds, GpuTimer.race_seconds

    def __init__(self, workload: Matmul, target: Target) -> None:
        self._workload, self._target = workload, target
        exact, random = exact_case(workload), random_case(workload, tensor_cores=True)
        self._anchored = [cancelling_case(workload, random)] if needs_anchor(workload) else []
        self.cases = exact, *self._anchored, random
        self._gpu = CheckingGpu(target, checks_cubin(workload, target.arch))
        self._findings = self._gpu.memory.allocate(ctypes.sizeof(Findings))
        self._c_memory = self._gpu.memory.allocate(_guarded_bytes(workload.operands["c"]))
        # The exact case lies on the least alignment that a kernel is promised.
        self._addresses = {
            case.name: self._draw(case, GPU_ALIGNMENT * (case is self.cases[0])) for case in self.cases
        }
        self._expected = {case.name: self._reference(case) for case in self.cases}
        self._rotation = self._rotate(self._addresses[self.cases[-1].name])
        self._gpu.wait()
        self._shorter: dict[int, GpuHarness] = {}
        for case in self._anchored:
            self._expect_anchor(case)
        self._shorter |= {each.m: GpuHarness(each, target) for each in shorter_workloads(workload)}

    def _fill(self, case: Case, name: str, address: int) -> None:
        operand, draw = self._workload.operands[name], case.draws[name]
        if operand.packed:
            self._gpu.upload(drawn_weights(operand.packed, case, name).words, address)
            return
        if name == "a" and self._workload.rounds_activations:
            self._gpu.upload(drawn_activations(self._workload, case).stored.ravel()[: operand.span], address)
            return
        scale = operand.role is OperandRole.SCALE
        kernel = "fill_input" if name in INPUTS else "fill_scale" if scale else "fill_output"
        seed = c_uint64(case.seed * 1000 + list(case.draws).index(name))
        values = _Draw(draw.limit, draw.density, draw.integers, draw.signed, draw.mirror)
        view = View.of(
            operand, address, transposed=bool(draw.mirror) and not self._workload.k_contiguous(name)
        )
        self._gpu.launch(kernel, math.prod(operand.extents), view, values, seed)
        if name == "a" and self._workload.norm:
            self._gpu.launch(
                "scale_rows", math.prod(operand.extents), view, (c_double * 4)(*row_factors(case))
            )

    def _draw(self, case: Case, offset: int) -> dict[str, int]:
        addresses = {"c": self._c_memory + GUARD_BYTES + offset}
        for name, operand in self._workload.operands.items():
            if name != "c":
                addresses[name] = self._gpu.poisoned(_guarded_bytes(operand)) + GUARD_BYTES + offset
                self._fill(case, name, addresses[name])
        return addresses

    def _reset_output(self, case: Case) -> None:
        byte_count = _guarded_bytes(self._workload.operands["c"])
        self._gpu.fill(self._c_memory, POISON, byte_count)
        if self._workload.accumulate:
            self._fill(case, "c", self._addresses[case.name]["c"])

    def _reference(self, case: Case) -> int:
        workload, addresses = self._workload, self._addresses[case.name]
        expected = self._gpu.memory.allocate(
            workload.batch * workload.m * workload.n * workload.epilogue_type.size
        )
        self._reset_output(case)
        operands = view_array([View.of(each, addresses[each.name]) for each in workload.epilogue_operands])
        tiles = workload.batch * ceil_div(workload.m, 64) * ceil_div(workload.n, 64)

        def scales(name: str) -> View:
            scaled = workload.scaling == "block" and not workload.weights
            return (
                View.of(workload.operands[f"scale_{name}"], addresses[f"scale_{name}"]) if scaled else View()
            )

        def factor(name: str) -> list[View]:
            """Its values, and any block scales."""
            operand, address = workload.operands[name], addresses[name]
            if operand.packed:
                values = drawn_weights(operand.packed, case, name).values
                self._gpu.upload(values, address := briefly.allocate(values.nbytes))
                operand = Operand.dense(name, DTYPES["float32"], values.shape)
            elif workload.rounds_activations:
                values = drawn_activations(workload, case).rounded
                self._gpu.upload(values, address := briefly.allocate(values.nbytes))
                operand = Operand.dense(name, operand.dtype, values.shape)
            return [View.of(operand, address, workload.transposed(name)), scales(name)]

        with DeviceMemory() as briefly:
            views = [view for name in ("a", *workload.weight_names) for view in factor(name)]
            norm = [c_void_p(addresses.get("norm")), c_void_p(briefly.allocate(8 * workload.m))]
            if workload.norm:
                self._gpu.launch("inverse_rms", workload.m, views[0], c_double(workload.norm), norm[1])
            factors = (View * 6)(*views)
            self._gpu.launch("reference", tiles * THREADS, factors, *norm, operands, c_void_p(expected))
            self._gpu.wait()
        return expected

    def _expect_anchor(self, case: Case) -> None:
        c = self._workload.operands["c"]
        with closing(Anchor(self._workload, self._target)) as anchor:
            require_right(self.check(anchor, self.cases[-1]))
            self._run(anchor, case)
            view = View.of(c, self._addresses[case.name]["c"])
            self._gpu.launch("adopt", math.prod(c.extents), view, c_void_p(self._expected[case.name]))
            self._gpu.wait()

    def _rotate(self, first: dict[str, int]) -> list[dict[str, int]]:
        """Copies of what is read, so that a timed launch finds nothing of the last one's in L2.

        All write one output, as in a program, whose allocator hands out the block that was freed last.
        """
        read = {
            name: each
            for name, each in self._workload.operands.items()
            if each.role is not OperandRole.OUTPUT
        }
        count = min(
            _MAX_ROTATION, ceil_div(self._gpu.rotation_bytes, sum(each.data_bytes for each in read.values()))
        )
        count = max(1, min(count, (1 << 30) // sum(each.span_bytes for each in read.values())))
        rotation = [dict(first) for _ in range(count)]
        for name, operand in read.items():
            step = round_up(operand.span_bytes, 1024)
            copies = self._gpu.memory.allocate(step * (count - 1))
            for index, addresses in enumerate(rotation[1:]):
                addresses[name] = copies + index * step
                self._gpu.copy(addresses[name], first[name], operand.span_bytes)
        return rotation

    def _workspace_for(self, executable: Executable) -> dict[str, int]:
        return {WORKSPACE: self._gpu.workspace(executable.workspace_bytes), ROWS: self._workload.m}

    def _run(self, executable: Executable, case: Case) -> None:
        workspace = self._workspace_for(executable)
        if executable.workspace_bytes:  # or a kernel could pass on what an earlier one left there
            self._gpu.fill(workspace[WORKSPACE], POISON, executable.workspace_bytes)
        self._reset_output(case)
        executable.bind(self._addresses[case.name] | workspace, self._gpu.stream)()

    def check(self, executable: Executable, case: Case) -> Verdict:
        self._run(executable, case)
        verdict = not_invariant(self._judge(case)) if case in self._anchored else self._judge(case)
        return first_fault(
            verdict, ((m, harness.check(executable, case)) for m, harness in self._shorter.items())
        )

    def check_after_timing(self) -> Verdict:
        return self._judge(self.cases[-1])

    def _judge(self, case: Case) -> Verdict:
        c, findings, found = self._workload.operands["c"], c_void_p(self._findings), Findings()
        self._gpu.fill(self._findings, 0, ctypes.sizeof(found))
        view, expected = View.of(c, self._addresses[case.name]["c"]), c_void_p(self._expected[case.name])
        self._gpu.launch("compare", math.prod(c.extents), view, expected, c_double(case.tolerance), findings)
        vectors = _guarded_bytes(c) // 16
        self._gpu.launch("count_strays", vectors, c_void_p(self._c_memory), c_int64(vectors), findings)
        self._gpu.download(found, self._findings)
        error = found.relative_error
        if found.wrong:
            rest, column = divmod(found.position - 1, c.columns)
            position = (*divmod(rest, c.rows), column)
            return Verdict(wrong_elements(case, found.wrong, position, found.found, found.expected), error)
        return Verdict(stray_writes(found.strays) if found.strays else None, error)

    def timer(
        self, executable: Executable, sample_seconds: float, timing: Timing, m: int | None = None
    ) -> GpuTimer:
        workspace = self._workspace_for(executable) | {ROWS: m or self._workload.m}
        self._reset_output(self.cases[-1])
        launches = [executable.bind(addresses | workspace, self._gpu.stream) for addresses in self._rotation]
        return GpuTimer(self._gpu.clock, launches, sample_seconds, timing)

    def close(self) -> None:
        self._gpu.close()
        for harness in self._shorter.values():
            harness.close()
