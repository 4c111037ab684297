"""The stored trials from which a strategy may learn."""

import math

from metasched.kinds.function.spaces import Recorded
from metasched.records import Timing
from metasched.spaces import SPACES
from metasched.strategies import Observation
from metasched.strategies.features import kernel_features
from metasched.target import Target
from metasched.tuning.task import TuningTask

# A cost model learns from this many of the most similar workloads, which bounds its time to train.
_WORKLOADS_TO_LEARN_FROM, _TRIALS_OF_ANOTHER = 12, 512


def history(task: TuningTask) -> list[Observation]:
    spaces = {**SPACES, **task.own_spaces}
    del spaces[Recorded.name]  # its decisions are a packed trace
    distance, stored = task.workload.distance, task.database.workloads(task.target)
    related = sorted((each for each in stored if math.isfinite(distance(each))), key=distance)
    observations = (
        Observation(workload, space, {**space.defaults, **record.decisions}, record.seconds)
        for workload in related[:_WORKLOADS_TO_LEARN_FROM]
        for record in task.database.trials(
            workload, task.target, limit=None if workload == task.workload else _TRIALS_OF_ANOTHER
        )
        # A time from elsewhere may be of another device or another method.
        if (space := spaces.get(record.space))
        and record.verdict != "unverified"
        and (record.seconds is None or Timing.of(record.method) is task.timing)
    )
    return [each for each in observations if _understood(each, task.target)]


def _understood(trial: Observation, target: Target) -> bool:
    """A later release, or an earlier form of a user's space, may have stored other decisions."""
    try:
        kernel_features(trial.workload, target, trial.space, trial.decisions)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return False
    return True
