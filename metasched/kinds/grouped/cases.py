"""The values on which kernels are checked. Nothing here depends on the device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from metasched.integers import ceil_div
from metasched.kinds.matmul.cpu_reference import draw_values
from metasched.kinds.matmul.drawn_weights import drawn_weights
from metasched.measure.cases import Case, Draw
from metasched.workload import Experts, Operand, OperandRole
from metasched.workload.formats import TILE_ROWS, Packing
from metasched.workload.routed import Product, Routed


def cases_of(workload: Routed) -> tuple[Case, Case]:
    """Their tolerance is 0, because the reference gives each element a bound of its own."""
    signed = {"a": True} | {
        name: each.role is OperandRole.INPUT for name, each in workload.operands.items() if _is_drawn(each)
    }
    return (
        Case("small-integer", 1, {name: Draw(2, True, sign) for name, sign in signed.items()}, 0.0),
        Case("random", 2, {name: Draw(1.0, False, sign) for name, sign in signed.items()}, 0.0),
    )


def _is_drawn(operand: Operand) -> bool:
    return operand.role in (OperandRole.INPUT, OperandRole.SCALE)


@dataclass(frozen=True)
class Stack:
    """The groups' matrices, as overlapping windows on one that is a little taller.

    They all differ, yet only one is drawn and kept in float64, where a real layer has a billion weights.
    """

    values: Any  # [rows, K]
    stored: Any  # the same rows, as kernels take them
    n: int
    shift: int  # rows from one group's window to the next
    rows_together: int  # in one row of `stored`

    def matrix(self, group: int) -> Any:
        return self.values[group * self.shift :][: self.n]

    def fill(self, operand: Any, groups: int, layout: str) -> None:
        by_group = operand.reshape(groups, -1, operand.shape[-1])
        for group in range(groups):
            window = self.stored[group * self.shift // self.rows_together :][: self.n // self.rows_together]
            by_group[group] = window if layout == "nt" else window.T


def weights_of(workload: Routed, case: Case) -> dict[str, Stack]:
    return {
        each.operand: _stack(workload, each, case)
        for each in workload.products
        if not workload.operands[each.operand].written
    }


def _stack(workload: Routed, product: Product, case: Case) -> Stack:
    (name, n, k), others = product, workload.group_count - 1
    if packed := workload.operands[name].packed:
        shift = max(TILE_ROWS, packed.format.block_rows)
        drawn = drawn_weights(Packing(packed.format, n + others * shift, k), case)
        return Stack(drawn.values.astype(np.float64), drawn.words, n, shift, TILE_ROWS)
    random = np.random.default_rng([case.seed, n, k])
    stored = draw_values(random, case.draws[name], (n + others, k)).astype(workload.in_type.numpy)
    if workload.layout == "nn":
        stored = np.asfortranarray(stored)  # so that each group's transpose is copied row by row
    return Stack(stored.astype(np.float64), stored, n, 1, 1)


def spread(scales: Any, height: int, width: int, shape: tuple[int, ...]) -> Any:
    """A matrix's scales, each of which serves `height` x `width` elements, as one for each element."""
    blocks = np.reshape(scales, (ceil_div(shape[0], height), ceil_div(shape[1], width)))
    return blocks[np.ix_(np.arange(shape[0]) // height, np.arange(shape[1]) // width)]


def scaled_rows(workload: Routed, inputs: Mapping[str, Any], dtype: Any = np.float64) -> Any:
    """The values that the first product's rows stand for."""
    rows = inputs["x" if isinstance(workload, Experts) else "a"].astype(dtype)
    if "scale_a" not in inputs:
        return rows
    height = len(rows) if workload.scaling == "tensor" else 1
    return rows * spread(inputs["scale_a"], height, workload.scale_width(rows.shape[1]), rows.shape)


def inputs_of(workload: Routed, case: Case) -> dict[str, Any]:
    """Every input but the weights and the routing, in its own dtype."""
    random, weights = np.random.default_rng(case.seed), {each.operand for each in workload.products}
    found = {
        name: np.array(draw_values(random, case.draws[name], operand.shape), np.float64)
        for name, operand in workload.operands.items()
        if _is_drawn(operand) and name not in weights
    }
    if isinstance(workload, Experts):
        # Gates of about 3 meet the activation's bend and its clamp, and keep the result within float16.
        typical = math.sqrt(workload.hidden) * (2.5 if case.draws["x"].integers else 1 / 3)
        found["x"] *= 2.0 ** min(0, round(math.log2(3 / typical)))
    if workload.rounds:  # or all blocks would get the same scale
        rows = found["x" if isinstance(workload, Experts) else "a"]
        width = workload.scale_width(k := rows.shape[1])
        rows *= (2.0 ** -random.integers(0, 3, (len(rows), ceil_div(k, width)))).repeat(width, axis=1)[:, :k]
    return {name: values.astype(workload.operands[name].dtype.numpy) for name, values in found.items()}
