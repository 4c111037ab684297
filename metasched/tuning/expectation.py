"""What a search is likely to reach and to cost, before any kernel is built."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from metasched.records import Record, is_representative
from metasched.target import Target
from metasched.tuning.final import expected_race_seconds
from metasched.tuning.roofline import LAUNCH_SECONDS, Roofline
from metasched.workload import Workload


class _Reach(NamedTuple):
    of_bandwidth: float
    of_peak_rate: float  # a GPU cannot hold its top clock while its tensor cores work


# What tuned kernels reach, rounded from the suites in docs/benchmarks.md.
_REACH = {"cuda": _Reach(0.92, 0.75), "cpu": _Reach(0.9, 0.7)}
_RAGGED = 1.1  # rows that do not start on 16 bytes take narrower loads and stores
# Records say most about workloads within this distance, which is about as many doublings of a size.
_NEAR, _NEIGHBOURS = 3, 3
# To sample and build one candidate on one core, and the calls of its kernel that check and time it.
_BUILD_SECONDS, _CALLS_A_TRIAL = 0.55, {"cuda": 40, "cpu": 10}
START_SECONDS = 5.0  # for TVM and the workers to load


def modelled_seconds(workload: Workload, roofline: Roofline) -> float:
    """The time of a well-tuned kernel."""
    reach = _REACH[roofline.target.kind]
    computing = roofline.compute_seconds(workload) / reach.of_peak_rate
    moving = roofline.memory_seconds(workload) / reach.of_bandwidth
    # The two overlap, but not perfectly: where they are equal, the kernel takes a quarter longer than either.
    together: float = (computing**3 + moving**3) ** (1 / 3)
    return LAUNCH_SECONDS[roofline.target.kind] + together * (_RAGGED if workload.is_ragged else 1)


def expected_seconds(workload: Workload, roofline: Roofline, records: Sequence[Record]) -> float:
    """The model, corrected by how far it is off for the most similar workloads that have been tuned."""
    raced = (each for each in records if not each.provisional and is_representative(each))
    near = [each for each in raced if workload.distance(each.workload) <= _NEAR]
    near.sort(key=lambda each: workload.distance(each.workload))
    errors = [
        each.seconds / modelled_seconds(each.workload, roofline)
        for each in near[:_NEIGHBOURS]
        if each.seconds
    ]
    # The model keeps a vote, since one record may come from a short search.
    return modelled_seconds(workload, roofline) * statistics.geometric_mean([1.0, *errors])


def tuning_seconds(target: Target, kernel_seconds: float, trials: int, builders: int) -> float:
    a_trial = _BUILD_SECONDS / builders + _CALLS_A_TRIAL[target.kind] * kernel_seconds
    return trials * a_trial + expected_race_seconds(target, kernel_seconds)
