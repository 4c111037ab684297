"""The activations on which kernels are checked that round them to fp8, and their values once rounded."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from metasched.integers import ceil_div
from metasched.kinds.matmul.cpu_reference import draw_values
from metasched.measure.cases import INPUT_POISON, Case, Draw
from metasched.quantization.activations import rounded_activations
from metasched.workload import Matmul
from metasched.workload.quantized import SCALE_BLOCK

_NUDGE = 1 / 40  # less than half the distance between two codes


@dataclass(frozen=True)
class DrawnActivations:
    stored: Any  # [M,pitch], with poison after each row
    rounded: Any  # [M,K], in the same dtype, which holds them exactly


def drawn_activations(workload: Matmul, case: Case) -> DrawnActivations:
    return _drawn(workload, case.seed, case.draws["a"])


@functools.lru_cache(maxsize=1)
def _drawn(workload: Matmul, seed: int, draw: Draw) -> DrawnActivations:
    m, k, dtype = workload.m, workload.k, workload.in_type.numpy
    random = np.random.default_rng([seed, m, k])
    values = draw_values(random, draw, (m, k)).astype(np.float32)
    # Groups differ in size, so that one's scale fits no other.
    width = SCALE_BLOCK if workload.scaling == "block" else k
    sizes = np.exp2(-random.integers(0, 3, (m, ceil_div(k, width))).astype(np.float32))
    values *= sizes.repeat(width, axis=1)[:, :k]
    if draw.integers:  # only a kernel that rounds them finds the integers again
        values *= 1 + _NUDGE * (2 * random.random((m, k), np.float32) - 1)
    stored = np.full((m, workload.operands["a"].pitch), INPUT_POISON, np.uint16).view(dtype)
    stored[:, :k] = values
    return DrawnActivations(stored, rounded_activations(stored[:, :k], str(workload.scaling)).astype(dtype))
