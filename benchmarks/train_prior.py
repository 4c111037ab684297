"""Rebuilds the cost model's prior for Hopper from benchmarks/prior_trials.json.gz.

    python benchmarks/train_prior.py [DATABASE]

With a database, its Hopper trials first replace that file. benchmarks/collect_trials.py adds to it.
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
    write_compressed(TRIALS, {"target": target.describe(), "trials": trials})


def training_set():
    stored = read_compressed(TRIALS)
    return Target.from_description(stored["target"]), [
        Observation(Matmul.from_description(workload), SPACES[space], decisions, seconds)
        for workload, space, decisions, seconds in stored["trials"]
    ]


if __name__ == "__main__":
    for location in sys.argv[1:2]:
        export(location)
    target, observations = training_set()
    CostModel(target, None).fit_prior(observations).save(prior_path(target.arch))
    print(
        f"{len(observations)} trials of {len({each.workload for each in observations})} workloads on {target}"
    )
