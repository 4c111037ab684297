"""Matrix times a few vectors, on any GPU: warps stream rows of B straight into registers."""

import functools
import operator
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from metasched.codegen.emit import (
    WARP,
    Expr,
    Grid,
    Thread,
    assign,
    await_previous_kernel,
    build_kernel,
    loop,
    ptx,
    registers,
    strided,
    sync_block,
    u32,
    unrolled,
    variable,
    when,
)
from metasched.codegen.inputs import Input, Inputs
from metasched.codegen.norm import sum_over_warp
from metasched.codegen.output import Output
from metasched.codegen.tile_scheduler import MAX_TILES, Tile
from metasched.codegen.tir_math import inverse_rms
from metasched.codegen.values import VECTOR_BYTES, global_address, load_words, pack, store_words, unpack
from metasched.integers import ceil_div, round_up
from metasched.kinds.matmul.spaces.gpu import (
    can_pair,
    can_preload,
    epilogue_of,
    inputs_of,
    parameters_of,
    pdl_choices,
    weights_of,
)
from metasched.kinds.matmul.spaces.invariance import OTHER_ORDER, breaks_invariance
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.occupancy import resident_blocks
from metasched.spaces.sampling_weights import evenly
from metasched.target import Target
from metasched.workload import Matmul

# With more rows of A the multiply-adds take longer than the loads, and tensor cores win.
_MAX_ROWS = 4
_MOST_BLOCKS = 24  # that a multiprocessor holds, on every GPU with dependent launch
_WORKING_REGISTERS = 16  # addresses and counters


@dataclass(frozen=True)
class _Plan:
    workload: Matmul
    columns: int  # a block takes this many rows of B, and so columns of C
    warps: int  # the warps of a block share out K
    unroll: int  # vectors of each row that a thread requests before it uses any
    pdl: int
    prefetch: int  # the block's rows are requested into L2 before the previous kernel ends
    # The first `unroll` vectors of constant weights are loaded before the previous kernel ends. With 2, the
    # next are requested as soon as it has, and before those are used.
    preload: int = 0
    past_l1: int = 0  # the weights are not kept in L1, where they would push out A, which every block reads

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def outputs(self) -> int:
        return self.workload.m * self.columns

    @property
    def products(self) -> int:
        return self.outputs * len(self.workload.weight_names)

    @property
    def sums(self) -> int:
        """A thread's: for each weight a block's outputs, and then for a norm each row's squares."""
        return self.products + self.workload.m * bool(self.workload.norm)

    @property
    def vectors_in_flight(self) -> int:
        rows = self.columns * len(self.workload.weight_names) + self.workload.m
        return rows * self.unroll * max(1, self.preload)

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.sums * self.workload.accumulator.size

    def blocks_per_sm(self, target: Target) -> int:
        """With registers to spare, ptxas unpacks preloaded weights during the wait, and fewer blocks fit."""
        if not self.preload:
            return 1
        vectors = self.vectors_in_flight + self.preload * self.unroll * bool(self.workload.norm)
        held_bytes = vectors * VECTOR_BYTES + self.sums * self.workload.accumulator.size
        needed = round_up(held_bytes // 4 + _WORKING_REGISTERS, 8)
        return min(resident_blocks(target, self.threads, needed, self.shared_bytes), _MOST_BLOCKS)

    @property
    def blocks_a_matrix(self) -> int:
        return ceil_div(self.workload.n, self.columns)


def _vectors(workload: Matmul) -> int:
    return workload.k * workload.in_type.size // VECTOR_BYTES


def _inputs(workload: Matmul) -> Inputs:
    # Every block reads all of A anyway, so a norm needs no kernel of its own.
    return inputs_of(replace(workload, norm=None), k_major=True)


class Gemv(Space):
    name = "gemv"
    fuses = ("norm", "gate")

    def share(self, workload: Matmul, target: Target) -> float:
        if breaks_invariance(self.name, workload, target):
            return 0
        whole_vectors = workload.k * workload.in_type.size % VECTOR_BYTES == 0
        applies = target.sm >= 80 and workload.k_contiguous("b") and not workload.in_type.scaled
        return 0.5 if applies and whole_vectors and can_pair(workload) and workload.m <= _MAX_ROWS else 0

    def sketches(self, workload: Matmul, target: Target) -> list[Sketch]:
        # Timed alone, a kernel cannot show what loading ahead gains, and it costs nothing.
        sketches, preload = [], target.sm >= 90 and can_preload(workload, _inputs(workload))
        for warps in (1, 2, 4, 8):
            rounds = ceil_div(_vectors(workload), warps * WARP)
            # Blocks that preload all their weights would end together, and leave memory idle.
            deepest = max(1, rounds // 2) if preload else rounds
            if warps == 1 or warps * WARP < 2 * _vectors(workload):
                choices = {
                    "columns": evenly(count for count in (1, 2, 4, 8) if count < 2 * workload.n),
                    "unroll": evenly(count for count in (1, 2, 4) if count <= deepest),
                    "pdl": pdl_choices(workload, {0: 0.1, 1: 1.0, 2: 1.0}) if target.sm >= 90 else {0: 1.0},
                    "prefetch": evenly((0, 1) if target.sm >= 90 and not preload else (0,)),
                }
                if preload:
                    choices["preload"] = evenly((1, 2) if rounds > 1 else (1,))
                    choices["past_l1"] = evenly((1,))
                sketches.append(Sketch({"warps": warps}, choices, min(warps, 4)))
        return sketches

    def reject(self, workload: Matmul, target: Target, decisions: Decisions) -> str | None:
        if breaks_invariance(self.name, workload, target):
            return OTHER_ORDER
        plan = _Plan(workload, **decisions)
        if plan.vectors_in_flight > 24:
            return "the vectors in flight do not fit in registers"
        if plan.prefetch and not plan.pdl:
            return "there is nothing to prefetch behind without dependent launch"
        if plan.preload and not (plan.pdl and can_preload(workload, _inputs(workload))):
            return "only constant weights may be loaded before the previous kernel ends"
        return "too many blocks" if workload.batch * plan.blocks_a_matrix > MAX_TILES else None

    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program:
        plan, inputs = _Plan(workload, **decisions), _inputs(workload)
        blocks, resident = workload.batch * plan.blocks_a_matrix, plan.blocks_per_sm(target)
        grid = Grid(blocks, plan.threads, plan.shared_bytes, blocks_per_sm=resident, dependent=bool(plan.pdl))
        parameters = parameters_of(workload, inputs.workspace_bytes)
        kernel = build_kernel(grid, parameters, [], lambda thread: _block(plan, inputs, thread))
        functions = {**inputs.copy_kernels(name, plan.pdl), name: kernel}
        return Program(functions, "tirx", workspace_bytes=inputs.workspace_bytes)


def _block(plan: _Plan, inputs: Inputs, thread: Thread) -> None:
    workload = plan.workload
    batch, first = thread.block // plan.blocks_a_matrix, thread.block % plan.blocks_a_matrix * plan.columns
    sources = weights_of(workload, inputs)
    if plan.prefetch:
        with when(thread.index < tirx.min(plan.columns, workload.n - first)):
            for source in sources:
                row = source.address(thread, batch, first + thread.index, 0)
                ptx(
                    "cp.async.bulk.prefetch.L2.global", row, u32(min(_vectors(workload), 2048) * VECTOR_BYTES)
                )
    sweep = plan.threads * plan.unroll
    sweeps = _vectors(workload) // sweep
    ahead = min(plan.preload, sweeps)
    if not ahead:
        await_previous_kernel(plan.pdl)
    sums = registers("sums", plan.sums, workload.accumulator.name)
    with unrolled("i", plan.sums) as index:
        assign(sums[index], 0)

    def load(source: Input, row: Expr, vector: Expr) -> list[Expr]:
        at = source.address(thread, batch, row, vector * (VECTOR_BYTES // source.size))
        read_once = plan.past_l1 and source is not inputs.a
        return load_words("global.L1::no_allocate" if read_once else "global", at, VECTOR_BYTES)

    def add_products(total: Expr, left: list[Expr], right: list[Expr]) -> None:
        assign(total, functools.reduce(operator.add, map(operator.mul, left, right), total))

    def normalised(left: list[list[Expr]], vector: Expr) -> list[list[Expr]]:
        """Times the norm's weights. Each row's scale is applied to its sums."""
        words = load_words(
            "global", global_address(thread.addresses["norm"], vector, VECTOR_BYTES), VECTOR_BYTES
        )
        factors = unpack(words, workload.in_type, len(left[0]))
        for i, a in enumerate(left):
            add_products(sums[plan.products + i], a, a)
        return [[variable("x", x * factor) for x, factor in zip(a, factors, strict=True)] for a in left]

    def load_weights(vectors: list[Expr]) -> list[list[list[Expr]]]:
        columns = [tirx.min(first + j, workload.n - 1) for j in range(plan.columns)]
        return [
            [load(source, column, vector) for source in sources for column in columns] for vector in vectors
        ]

    def multiply(vectors: list[Expr], weights: list[list[list[Expr]]]) -> None:
        count = VECTOR_BYTES // workload.in_type.size
        for vector, rows in zip(vectors, weights, strict=True):
            left = [unpack(load(inputs.a, i, vector), workload.in_type, count) for i in range(workload.m)]
            left = normalised(left, vector) if workload.norm else left
            for place, words in enumerate(rows):
                weight, j = divmod(place, plan.columns)
                right = unpack(words, workload.in_type, count)
                for i, a in enumerate(left):
                    add_products(sums[weight * plan.outputs + i * plan.columns + j], a, right)

    def of_sweep(number: Expr) -> list[Expr]:
        return [number * sweep + part * plan.threads + thread.index for part in range(plan.unroll)]

    if ahead:
        held = load_weights(of_sweep(0))
        await_previous_kernel(plan.pdl)
        held += load_weights(of_sweep(1)) if ahead > 1 else []
        multiply([vector for number in range(ahead) for vector in of_sweep(number)], held)
    if sweeps > ahead:
        with loop("sweep", sweeps - ahead) as done:
            multiply(vectors := of_sweep(done + ahead), load_weights(vectors))
    if _vectors(workload) % sweep:
        with strided("vector", sweeps * sweep + thread.index, _vectors(workload), plan.threads) as vector:
            multiply([vector], load_weights([vector]))
    _reduce_and_store(plan, thread, sums, batch, first)


def _reduce_and_store(plan: _Plan, thread: Thread, sums: Any, batch: Expr, first: Expr) -> None:
    workload, dtype = plan.workload, plan.workload.accumulator
    count = plan.sums

    def slot(warp: Expr, index: Expr) -> Expr:
        return thread.shared + u32((warp * count + index) * dtype.size)

    with unrolled("i", count) as index:
        total = variable("total", sums[index])
        sum_over_warp(total)
        with when(thread.lane == 0):
            store_words("shared", slot(thread.warp, index), pack([total], dtype), dtype.size)
    sync_block()

    def of_block(index: Expr) -> Expr:
        parts = [load_words("shared", slot(warp, index), dtype.size) for warp in range(plan.warps)]
        return functools.reduce(operator.add, (unpack(words, dtype, 1)[0] for words in parts))

    with when(thread.index < plan.outputs):
        totals = [of_block(thread.index + start) for start in range(0, plan.products, plan.outputs)]
        output = Output(
            epilogue_of(workload), thread, False, (workload.m, plan.blocks_a_matrix * plan.columns)
        )
        row, column = thread.index // plan.columns, first + thread.index % plan.columns
        if workload.norm:
            scale = variable("scale", inverse_rms(of_block(plan.products + row), workload.k, workload.norm))
            totals = [each * scale for each in totals]
        total = output.epilogue.gated(*totals) if workload.gate else totals[0]
        output.finish_and_write(Tile(batch, 0, first, thread.rows(workload.m)), [row], column, [[total]])
