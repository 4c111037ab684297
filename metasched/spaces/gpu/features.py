"""Features that mean the same in every GPU space."""

import math

from metasched.integers import ceil_div
from metasched.target import Target
from metasched.workload import Matmul


def tiling_features(
    workload: Matmul, target: Target, tile: tuple[int, int], blocks: int, resident: int
) -> dict[str, float]:
    """For `blocks` tiles of work in all, of which `resident` fit on the GPU at once."""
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
