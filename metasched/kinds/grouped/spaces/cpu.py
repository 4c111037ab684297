"""CPU: one space for each way in which the weights lie. An `Experts` layer's products share decisions."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

from metasched.integers import ceil_div, round_up
from metasched.kinds.grouped.spaces.kernels import experts_layer, function_of, grouped_rows, weight_gradient
from metasched.kinds.grouped.spaces.products import Decode, Dot, Multiplier, Outer, row_tiles
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.sampling_weights import evenly, favour_fastest
from metasched.target import Target
from metasched.workload import Experts
from metasched.workload.routed import Routed

Weights = dict[int, float]
_SUMS_IN_FLIGHT = 8  # two multiply-add units, with a latency of four cycles


def _lanes(target: Target) -> int:
    return min(max(target.vector_bytes // 4, 4), 16)


def _run_lengths(workload: Routed) -> list[int]:
    """The rows of a group that has any, around their mean."""
    mean = workload.slots / workload.busy_groups
    spread = (mean - 1) ** 0.5
    return [max(1, round(mean + step * spread / 2)) for step in range(-2, 4)]


def _heights(workload: Routed) -> list[int]:
    """Of register tiles. A token goes to an expert once, so a run is no longer than the tokens."""
    return [rows for rows in (1, 2, 3, 4, 5, 6, 8) if rows <= workload.rows[-1]]


def _tile_cycles(workload: Routed, rows: int, vectors: int) -> float:
    """For one vector of weights, on a typical run. A step is bound by its multiply-adds or by its loads."""
    cycles = 0.0
    for left in _run_lengths(workload):
        for size in row_tiles(rows):
            step = max(size * vectors, _SUMS_IN_FLIGHT, size + vectors) / 2 + 0.25 * (size + vectors)
            cycles, left = cycles + left // size * step / vectors, left % size
    return cycles * (1 + 0.01 * rows)  # of equals, the one with less code


def _chunk_rows(workload: Routed) -> Weights:
    """A group that two chunks share has its weights read twice, but a long chunk leaves the caches."""
    run = workload.slots / workload.busy_groups
    sizes = sorted({min(size, workload.slots) for size in (32, 128, 512, 2048)})
    return dict(favour_fastest(((size, 1 + min(run / size, 1) / 4 + size / 8192) for size in sizes), 3, 10))


def _strips(extents: Iterable[int], tile: int, target: Target, widths: Iterable[int]) -> Weights:
    """Tiles in a task, for strips of about these widths. Those that leave the threads equal shares lead."""
    extents = list(extents)
    counts = sorted({ceil_div(min(width, ceil_div(max(extents), target.cores)), tile) for width in widths})

    def longest_share(count: int) -> float:
        return sum(round_up(ceil_div(n, count * tile), target.cores) * count * tile for n in extents)

    return dict(favour_fastest(((count, longest_share(count)) for count in counts), 4, 10))


class _CpuSpace(Space):
    takes = Routed
    layout: ClassVar[str]

    def share(self, workload: Any, target: Target) -> float:
        ours = self.suits(workload) and workload.layout == self.layout
        return float(ours and target.kind == "cpu" and not workload.refusal(False))


class _ByRows(_CpuSpace):
    @abstractmethod
    def multiplier(self, lanes: int, decisions: Decisions) -> Multiplier: ...

    def lower(self, workload: Any, target: Target, decisions: Decisions, name: str) -> Program:
        own = {key: value for key, value in decisions.items() if key != "chunk_rows"}
        emit: Any = experts_layer if isinstance(workload, Experts) else grouped_rows
        multiply = self.multiplier(_lanes(target), own)
        return Program(
            {name: function_of(workload, partial(emit, workload, multiply, decisions["chunk_rows"]))}
        )


class CpuGroupedDot(_ByRows):
    name, layout = "cpu_grouped_dot", "nt"

    def sketches(self, workload: Any, target: Target) -> list[Sketch]:
        widths = [each.n for each in workload.products]
        estimates = (
            ({"tile_rows": rows, "tile_columns": columns}, _tile_cycles(workload, rows, columns))
            for rows, columns in itertools.product(_heights(workload), (1, 2, 3, 4, 6, 8))
            if rows * columns + min(rows, columns) + 1 <= target.vector_registers and columns <= max(widths)
        )
        return [
            Sketch(
                fixed,
                {
                    "strip_tiles": _strips(widths, fixed["tile_columns"], target, (16, 48, 128)),
                    "chunk_rows": _chunk_rows(workload),
                },
                weight,
            )
            for fixed, weight in favour_fastest(estimates, 10, 6)
        ]

    def multiplier(self, lanes: int, decisions: Decisions) -> Multiplier:
        return Dot(lanes, **decisions)


def _outer_tiles(heights: Iterable[int], width: int, target: Target) -> list[tuple[int, int]]:
    """Rows and vectors. The sums, one row of vectors and one broadcast value must stay in registers."""
    return [
        (rows, vectors)
        for rows, vectors in itertools.product(heights, (1, 2, 3, 4, 8))
        if (rows + 1) * vectors + 1 <= target.vector_registers
        and (vectors == 1 or vectors * _lanes(target) <= width)
    ]


class CpuGroupedOuter(_ByRows):
    name, layout = "cpu_grouped_outer", "nn"

    def sketches(self, workload: Any, target: Target) -> list[Sketch]:
        widths, deepest = [each.n for each in workload.products], max(each.k for each in workload.products)
        estimates = (
            ({"tile_rows": rows, "tile_vectors": vectors}, _tile_cycles(workload, rows, vectors))
            for rows, vectors in _outer_tiles(_heights(workload), max(widths), target)
        )
        return [
            Sketch(
                fixed,
                {
                    "strip_tiles": _strips(
                        widths, fixed["tile_vectors"] * _lanes(target), target, (256, 768, 4096)
                    ),
                    "block_depth": evenly(sorted({min(depth, deepest) for depth in (8, 16, 32, 96)})),
                    "chunk_rows": _chunk_rows(workload),
                },
                weight,
            )
            for fixed, weight in favour_fastest(estimates, 8, 6)
        ]

    def multiplier(self, lanes: int, decisions: Decisions) -> Multiplier:
        return Outer(lanes, **decisions)


class CpuGroupedDecode(_ByRows):
    """The decisions are those of `cpu_decode`."""

    name, layout = "cpu_grouped_decode", "nt"
    quantized = True

    def sketches(self, workload: Any, target: Target) -> list[Sketch]:
        def cycles(panel: int, rows: int) -> float:
            passes = ((run, run // rows + run % rows) for run in _run_lengths(workload))
            total = sum(run / 2 + (2 + 0.4 * count if panel else 1.2 * count) for run, count in passes)
            return total * (1 + 0.01 * rows)

        estimates = (
            ({"panel": panel, "rows": rows}, cycles(panel, rows))
            for panel, rows in itertools.product((0, 1), _heights(workload))
            if (5 * rows + 1 if panel else 2 * rows + 6) <= target.vector_registers
        )
        choices = {"chunk_rows": _chunk_rows(workload)}
        return [Sketch(fixed, choices, weight) for fixed, weight in favour_fastest(estimates, 6, 6)]

    def multiplier(self, lanes: int, decisions: Decisions) -> Multiplier:
        return Decode(lanes, **decisions)


class CpuGroupedGradient(_CpuSpace):
    name, layout = "cpu_grouped_gradient", "tn"

    def sketches(self, workload: Any, target: Target) -> list[Sketch]:
        heights = [rows for rows in (1, 2, 3, 4, 6, 8) if rows <= workload.n]
        estimates = (
            ({"tile_rows": rows, "tile_vectors": vectors}, 1 + (rows + vectors) / (rows * vectors))
            for rows, vectors in _outer_tiles(heights, workload.k, target)
        )
        return [
            Sketch(
                fixed,
                {"strip_tiles": _strips([workload.n], fixed["tile_rows"], target, (16, 48, 128))},
                weight,
            )
            for fixed, weight in favour_fastest(estimates, 8, 8)
        ]

    def lower(self, workload: Any, target: Target, decisions: Decisions, name: str) -> Program:
        tile = decisions["tile_rows"], decisions["tile_vectors"]
        emit = partial(weight_gradient, workload, _lanes(target), tile, decisions["strip_tiles"])
        return Program({name: function_of(workload, emit)})
