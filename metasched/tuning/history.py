"""The stored trials from which a strategy may learn."""

import math

from metasched.spaces import SPACES
from metasched.spaces.rules import Recorded
from metasched.strategies import Observation
from metasched.tuning.workbench import Workbench

# A cost model learns from this many of the most similar workloads, which bounds its time to train.
_WORKLOADS_TO_LEARN_FROM, _TRIALS_OF_ANOTHER = 12, 512


def history(bench: Workbench) -> list[Observation]:
    spaces = {**SPACES, **bench.own_spaces}
    del spaces[Recorded.name]  # its decisions are a packed trace
    distance, stored = bench.workload.distance, bench.database.workloads(bench.target)
    related = sorted((each for each in stored if math.isfinite(distance(each))), key=distance)
    return [
        Observation(workload, spaces[record.space], record.decisions, record.seconds)
        for workload in related[:_WORKLOADS_TO_LEARN_FROM]
        for record in bench.database.trials(
            workload, bench.target, limit=None if workload == bench.workload else _TRIALS_OF_ANOTHER
        )
        # A time from elsewhere may be of another device or another method.
        if record.space in spaces and record.verdict != "unverified"
    ]
