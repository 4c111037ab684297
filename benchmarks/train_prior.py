"""Rebuilds the cost model's prior for Hopper from benchmarks/prior_trials.json.gz.

    python benchmarks/train_prior.py [DATABASE]

The file has trials that were timed back to back, and fewer that were timed in context. Trees are fitted to
the former and refined on the latter. With a database, its Hopper trials first replace those timed in context.
benchmarks/collect_trials.py adds to them.
"""

import gzip
import json
import sys
from pathlib import Path

from metasched import Database, Matmul, Target
from metasched.spaces import SPACES
from metasched.strategies import Observation
from metasched.strategies.cost_model import CostModel, prior_path

TRIALS = Path(__file__).parent / "prior_trials.json.gz"


def write_compressed(path, value):
    path.write_bytes(gzip.compress(json.dumps(value, sort_keys=True).encode(), mtime=0))


def read_compressed(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def export(location):
    with Database(location) as database:
        records = database.trials(target="sm_90a")
    (target,) = {record.target for record in records}
    trials = [[r.workload.describe(defaults=False), r.space, r.decisions, r.seconds] for r in records]
    write_compressed(TRIALS, read_compressed(TRIALS) | {"target": target.describe(), "in_context": trials})


def training_set():
    """The target, and its trials by how they were timed."""
    stored = read_compressed(TRIALS)
    return Target.from_description(stored["target"]), {
        timing: [
            Observation(Matmul.from_description(workload), SPACES[space], decisions, seconds)
            for workload, space, decisions, seconds in stored[timing]
        ]
        for timing in ("back_to_back", "in_context")
    }


if __name__ == "__main__":
    for location in sys.argv[1:2]:
        export(location)
    (target, timings), prior = training_set(), None
    for timing, trials in timings.items():
        prior = CostModel(target, prior).fit_prior(trials)
        print(f"{timing}: {len(trials)} trials of {len({each.workload for each in trials})} workloads")
    prior.save(prior_path(target.arch))
