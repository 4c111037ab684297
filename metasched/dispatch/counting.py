"""Counts how the calls of `metasched.matmul` were served."""

from dataclasses import dataclass

from metasched.dispatch.selection import MOST_REMEMBERED, Choice
from metasched.workload import Matmul


@dataclass(frozen=True)
class Coverage:
    """The calls on one workload. A hit found a tuned result, and a miss did not."""

    workload: Matmul
    device: str
    hits: int
    misses: int
    kernel: str | None  # what the latest hit ran; None if the arrays' own library won its race


@dataclass(slots=True)
class Tally:
    """No lock guards it, so that counting costs a call next to nothing."""

    calls: int = 0
    kernel: str | None = None


# By workload and device: the misses, then the hits.
_tallies: dict[tuple[Matmul, str], tuple[Tally, Tally]] = {}


def tally_for(workload: Matmul, device: str, choice: Choice) -> Tally:
    if (pair := _tallies.get((workload, device))) is None:
        if len(_tallies) >= MOST_REMEMBERED:
            for each in coverage()[MOST_REMEMBERED // 2 :]:
                _tallies.pop((each.workload, each.device), None)
        pair = _tallies.setdefault((workload, device), (Tally(), Tally()))
    tally = pair[choice.tuned]
    tally.kernel = choice.kernel.name if choice.kernel else None
    return tally


def coverage() -> list[Coverage]:
    """Hits and misses since this process started, the most called workload first.

    Past 4,096 workloads, the less called half is dropped. Replays of a CUDA graph are not seen.
    """
    found = [
        Coverage(workload, device, hits.calls, misses.calls, hits.kernel)
        for (workload, device), (misses, hits) in list(_tallies.items())
    ]
    return sorted(found, key=lambda each: -each.hits - each.misses)
