"""What the GPU spaces share: a matmul in the terms of the kernel parts, and features of its tiling."""

import functools
import math
from dataclasses import replace

from metasched.codegen.activation_rounding import RoundedInputs, Rounding
from metasched.codegen.inputs import Directions, Input, Inputs
from metasched.codegen.output import Epilogue
from metasched.codegen.values import VECTOR_BYTES
from metasched.integers import ceil_div
from metasched.runtime.artifact import ROWS, WORKSPACE
from metasched.target import Target
from metasched.workload import Matmul


@functools.lru_cache(maxsize=64)
def inputs_of(workload: Matmul, k_major: Directions = None, whole_vectors: bool = False) -> Inputs:
    """`k_major` says which way rows must run, if the kernel cannot take both."""

    def source(name: str) -> Input:
        stored = workload.operands[name]
        return Input(
            stored if stored.stride else replace(stored, batch=1),
            workload.k_contiguous(name),
            run_time_rows=name == "a" and bool(workload.min_m),
        )

    if workload.rounds_activations:
        after_copies = Inputs.plan(source("a"), source("b"), k_major, whole_vectors).workspace_bytes
        rounding = Rounding(workload.operands["a"], str(workload.scaling), after_copies, widened=True)
        found = Inputs.plan(rounding.codes, source("b"), k_major, whole_vectors)
        return RoundedInputs(found.a, found.b, found.copies, rounding.end, rounding=rounding)
    norm = (workload.operands["norm"], workload.norm) if workload.norm else None
    return Inputs.plan(source("a"), source("b"), k_major, whole_vectors, norm)


def weights_of(workload: Matmul, inputs: Inputs) -> list[Input]:
    """B, and after it the `up` of a gate."""
    return [
        inputs.b,
        *[replace(inputs.b, stored=workload.operands[name]) for name in workload.weight_names[1:]],
    ]


def can_pair(workload: Matmul) -> bool:
    """Whether the two weights of a gate, if it has one, can be read where they lie. Only B is ever copied."""
    return not workload.gate or workload.operands["b"].rows_aligned(VECTOR_BYTES)


def can_preload(workload: Matmul, inputs: Inputs) -> bool:
    return workload.constant and inputs.b.stored.name == "b"  # and not a copy


def pdl_choices(workload: Matmul, weights: dict[int, float]) -> dict[int, float]:
    """Constant weights are for chains of kernels. Timed alone, a kernel cannot show what overlap gains."""
    return {pdl: weight for pdl, weight in weights.items() if pdl or not workload.constant}


def epilogue_of(workload: Matmul) -> Epilogue:
    operands = tuple(workload.epilogue_operands)
    return Epilogue(
        workload.steps, operands, workload.epilogue_type, workload.operands["c"], gate=workload.gate
    )


def parameters_of(workload: Matmul, workspace_bytes: int) -> list[str]:
    """The main kernel's parameters, but for its tensor maps."""
    return [*workload.operands, *[WORKSPACE] * bool(workspace_bytes), *[ROWS] * bool(workload.min_m)]


def tiling_features(
    workload: Matmul, target: Target, tile: tuple[int, int], blocks: int, resident: int
) -> dict[str, float]:
    """There are `blocks` tiles of work in all, of which `resident` fit on the GPU at once."""
    waves, area = ceil_div(blocks, resident), tile[0] * tile[1]
    return {
        "waves": waves,
        "wave_fill": blocks / (waves * resident),
        "blocks_a_core": min(blocks, resident) / target.cores,
        "tile_fill": workload.m
        * workload.n
        / (area * ceil_div(workload.m, tile[0]) * ceil_div(workload.n, tile[1])),
        "tile_area": math.log2(area),
        "tile_intensity": area / (sum(tile) * workload.in_type.size),
    }
