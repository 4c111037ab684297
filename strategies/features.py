"""A kernel as numbers for the cost model."""

import functools
import math

from metasched.records import Decisions
from metasched.spaces import Space
from metasched.target import Target
from metasched.workload import Matmul, Workload, kind_part


def kernel_features(workload: Matmul, target: Target, space: Space, decisions: Decisions) -> dict[str, float]:
    """No size of the workload is among them: what decides between kernels is how it meets the hardware."""
    return _cached_features(workload, target, space, tuple({**space.defaults, **decisions}.items()))


@functools.lru_cache(maxsize=1 << 13)  # holds a history and a few generations, in about 20 MiB
def _cached_features(
    workload: Matmul, target: Target, space: Space, decisions: tuple[tuple[str, int], ...]
) -> dict[str, float]:
    chosen = {f"{space.name}.{name}": value for name, value in decisions}
    own = space.features(workload, target, dict(decisions))
    # A space that gives no estimate starts from what its share says of it.
    guess = 0.4 - 0.2 * math.log(space.share(workload, target) or 1)
    return {space.name: 1, "estimate": guess, **_workload_features(workload, target), **chosen, **own}


@functools.lru_cache(maxsize=256)
def _workload_features(workload: Workload, target: Target) -> dict[str, float]:
    features: dict[str, float] = kind_part(workload.kind, "features").workload_features(workload, target)
    return features
