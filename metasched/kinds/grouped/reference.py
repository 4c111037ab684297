"""The right result in float64, and how far each element may stray. It shares no code with the kernels."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from metasched.kinds.grouped.cases import Stack, scaled_rows, spread
from metasched.workload import DTYPES, Experts, GroupedMatmul
from metasched.workload.experts import Gate
from metasched.workload.routed import Routed

_EPSILON = 2.0**-24  # of float32, in which sums are kept
_DEVIATIONS = 6  # that a sum of roundings stays within
_STEEPEST = 1.2  # no activation has a greater slope
_erf = np.vectorize(math.erf, otypes=[np.float64])


def reference(
    workload: Routed, inputs: Mapping[str, Any], weights: Mapping[str, Stack], index: Any, integers: bool
) -> tuple[Any, Any]:
    """The result before it is rounded, and its bounds. With `integers`, sums of the inputs are exact."""
    if isinstance(workload, Experts):
        return _layer(workload, inputs, weights, index, integers)
    assert isinstance(workload, GroupedMatmul)
    expected, error = np.zeros(workload.output.shape), np.zeros(workload.output.shape, np.float32)
    a = scaled_rows(workload, inputs)
    if workload.rounds:
        a, _ = _rounded(a, np.zeros_like(a), workload.scale_width(workload.k))
    for group, rows in _groups(index, workload.m):
        if workload.layout == "tn":
            expected[group], error[group] = _product(a[rows].T, inputs["b"][rows].astype(float).T, integers)
            continue
        b = weights["b"].matrix(group)
        if "scale_b" in inputs:
            block = workload.scale_height, workload.scale_width(workload.k)
            b = b * spread(inputs["scale_b"][group], *block, b.shape)
        expected[rows], error[rows] = _product(a[rows], b, integers)
    return expected, error


def _groups(ends: Any, m: int) -> Iterator[tuple[int, slice]]:
    first = 0
    for group, end in enumerate(ends.tolist()):
        if min(end, m) > first:
            yield group, slice(first, first := min(end, m))


def _lengths(matrix: Any) -> Any:
    return np.sqrt(np.einsum("ij,ij->i", matrix, matrix))


def _product(a: Any, b: Any, exact: bool) -> tuple[Any, Any]:
    """`a @ b.T`. Its K roundings, of sums of about `|a| |b| / sqrt(K)`, cancel like a random walk."""
    if exact:
        return a @ b.T, 0.0
    return a @ b.T, _DEVIATIONS * _EPSILON * np.outer(_lengths(a), _lengths(b))


def tensor_core_error(workload: Routed, k: int) -> float:
    """The most that a GPU's sum of `k` products strays, as a share of `|a| |b|`. A matmul has the same."""
    error = _DEVIATIONS * _EPSILON
    if workload.in_type.size < 4:
        error += _DEVIATIONS * _EPSILON * math.sqrt(k) / 4  # tensor cores truncate, which does not cancel
    if workload.scaling:  # and they keep fewer digits of fp8 products
        error += _DEVIATIONS * 2 * 2.0 ** -(DTYPES["float8_e4m3fn"].product_digits or 0) / math.sqrt(k)
    return error


def _rounded(values: Any, slack: Any, width: int) -> tuple[Any, Any]:
    """Rounds to fp8 values that are known to within `slack`. Returns them with their new slack.

    Most round the same way from both ends of their interval, and are then known exactly. For the others
    this gives the middle between the two results.
    """
    starts = np.arange(0, values.shape[1], width)
    largest = np.maximum.reduceat(np.abs(values) + slack, starts, axis=1)
    scales = 2.0 ** np.ceil(np.log2(np.maximum(largest / 448, 2.0**-100)))
    least_step = spread(scales, 1, width, values.shape) * 2.0**-9

    def nearest(x: Any) -> Any:
        step = np.maximum(2.0 ** (np.frexp(x)[1] - 4.0), least_step)
        return np.rint(x / step) * step

    low, high = nearest(values - slack), nearest(values + slack)
    # A smaller scale would keep more of the least values. Errors at the ends count more than uniform ones.
    return (low + high) / 2, math.sqrt(3) * (high - low + least_step * (slack > 0)) / 2


def _activations(gate: Gate, g: Any, up: Any) -> tuple[Any, Any]:
    """The two factors of the gate's product."""

    def sigmoid(x: Any) -> Any:
        return 0.5 + 0.5 * np.tanh(x / 2)

    if gate.name == "silu":
        return g * sigmoid(g), up
    if gate.name == "gelu":
        return g * (1 + _erf(g / math.sqrt(2))) / 2, up
    if gate.name == "gelu_tanh":
        return g * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2, up
    g = np.minimum(g, gate.limit)
    return g * sigmoid(gate.alpha * g), np.clip(up, -gate.limit, gate.limit) + gate.offset


def _layer(
    workload: Experts, inputs: Mapping[str, Any], weights: Mapping[str, Stack], ids: Any, integers: bool
) -> tuple[Any, Any]:
    expected, error, inner = np.zeros(workload.output.shape), np.zeros(workload.output.shape), workload.inner
    halves = (
        (np.s_[:, 0::2], np.s_[:, 1::2]) if workload.interleaved else (np.s_[:, :inner], np.s_[:, inner:])
    )

    def projected(a: Any, name: str, expert: int, exact: bool) -> tuple[Any, Any]:
        sums, stray = _product(a, weights[name].matrix(expert), exact)
        if workload.bias:
            sums += inputs[f"{name}_bias"][expert].astype(np.float64)
        return sums, stray + 2 * _EPSILON * np.abs(sums)

    x = scaled_rows(workload, inputs)
    if workload.rounds:
        x, _ = _rounded(x, np.zeros_like(x), workload.scale_width(workload.hidden))
    for expert in np.unique(ids[(ids >= 0) & (ids < workload.experts)]).tolist():
        # A token that names an expert twice gets its result twice.
        tokens = np.flatnonzero((ids == expert).any(axis=1))
        shares = np.where(ids[tokens] == expert, inputs["routing_weights"][tokens], 0).astype(np.float64)
        sums, stray = projected(x[tokens], "gate_up", expert, integers)
        (g, up), (g_stray, up_stray) = ([each[half] for half in halves] for each in (sums, stray))
        left, right = _activations(workload.gate, g, up)
        hidden = left * right
        # The sums' errors, the activation's, and one rounding to the dtype, which tensor cores need.
        slack = (_STEEPEST * g_stray + 16 * _EPSILON * np.abs(g)) * np.abs(right) + np.abs(left) * up_stray
        slack += workload.in_type.epsilon * np.abs(hidden)
        if workload.rounds:
            hidden, slack = _rounded(hidden, slack, workload.scale_width(inner))
        results, stray = projected(hidden, "down", expert, False)
        # The weights' signs are random, so those errors add up as a random walk. Each is uniform.
        stray += _DEVIATIONS / math.sqrt(3) * np.sqrt(slack**2 @ (weights["down"].matrix(expert) ** 2).T)
        stray += workload.top_k * _EPSILON * np.abs(results)
        expected[tokens] += shares.sum(axis=1, keepdims=True) * results
        error[tokens] += np.abs(shares).sum(axis=1, keepdims=True) * stray
    return expected, error
