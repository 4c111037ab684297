"""Rebuilds the cost model's prior for Hopper from benchmarks/prior_trials.json.gz.

    python benchmarks/train_prior.py [DATABASE] [--only-fma]

The file has trials that were timed back to back, and fewer that were timed in context. Trees are fitted to
the former and refined on the latter. With a database, its Hopper trials first replace those timed in context.
benchmarks/collect_trials.py adds to them. A third set refines the prior for the `fma` space alone.
"""

import argparse
import gzip
import json
from pathlib import Path

from metasched import Database, Matmul, Target
from metasched.spaces import SPACES
from metasched.strategies import Observation
from metasched.strategies.cost_model import CostModel, prior_path
from metasched.strategies.trees import Trees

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
    """The target, and its trials by their set."""
    stored = read_compressed(TRIALS)
    return Target.from_description(stored["target"]), {
        name: [
            Observation(Matmul.from_description(workload), SPACES[space], decisions, seconds)
            for workload, space, decisions, seconds in stored[name]
        ]
        for name in ("back_to_back", "in_context", "fma")
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("database", nargs="?")
    parser.add_argument("--only-fma", action="store_true", help="keeps the trees that rank the other spaces")
    given = parser.parse_args()
    if given.database:
        export(given.database)
    target, sets = training_set()
    for name, trials in sets.items():
        print(f"{name}: {len(trials)} trials of {len({each.workload for each in trials})} workloads")
    if not given.only_fma:
        first = CostModel(target, None).fit_prior(sets["back_to_back"])
        CostModel(target, first).fit_prior(sets["in_context"]).save(prior_path(target.arch))
    model = CostModel(target, Trees.load(prior_path(target.arch)))
    model.fit_space(sets["in_context"] + sets["fma"], "fma").save(prior_path(target.arch, "fma"))
