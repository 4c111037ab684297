"""The stored trials from which a strategy may learn."""

from metasched.spaces import SPACES
from metasched.strategies import Observation
from metasched.tuning.workbench import Workbench
from metasched.workload import Matmul

# A cost model learns from this many of the most similar workloads, which bounds its time to train.
_WORKLOADS_TO_LEARN_FROM = 12


def history(bench: Workbench) -> list[Observation]:
    spaces = {**SPACES, **bench.own_spaces}
    stored = [each.workload for each in bench.database.stats(target=bench.target)]
    matmuls = sorted((each for each in stored if isinstance(each, Matmul)), key=bench.workload.distance)
    return [
        Observation(workload, spaces[record.space], record.decisions, record.seconds)
        for workload in matmuls[:_WORKLOADS_TO_LEARN_FROM]
        for record in bench.database.trials(workload, bench.target)
        if record.space in spaces
    ]
