"""Tunes one shape five times, each from an empty database and with its own seed, then races the winners.

python benchmarks/repeatability.py cpu | cuda
"""

import sys
from contextlib import closing

import metasched
from metasched import Matmul
from metasched.measure.runner_client import RunnerClient
from metasched.tuning.loading import build_record

WORKLOADS = {"cpu": Matmul(512, 512, 512), "cuda": Matmul(2048, 2048, 2048, dtype="bf16", layout="nt")}
RACE_SECONDS = {"cpu": 2.0, "cuda": 0.5}


def race(records, seconds):
    """Their times, from one race in a new runner."""
    workload = records[0].workload
    with closing(RunnerClient(records[0].target)) as runner:
        for number, record in enumerate(records):
            if error := runner.enter(workload, number, build_record(record)).error:
                raise SystemExit(error)
        entries, _ = runner.race(workload, range(len(records)), seconds, cold=False)
    return [entry.seconds for entry in entries]


if __name__ == "__main__":
    if sys.argv[1:] not in (["cpu"], ["cuda"]):
        sys.exit(__doc__)
    kind = sys.argv[1]
    winners = [metasched.tune(WORKLOADS[kind], kind, seed=seed, db=":memory:").best for seed in range(5)]
    fresh = race(winners, RACE_SECONDS[kind])
    print(f"{winners[0].workload} on {winners[0].target}, {winners[0].strategy}")
    for record, seconds in zip(winners, fresh, strict=True):
        print(f"  stored {record.seconds * 1e6:.2f} us, fresh {seconds * 1e6:.2f} us")
    drift = max(abs(record.seconds / seconds - 1) for record, seconds in zip(winners, fresh, strict=True))
    print(
        f"the winners are within {max(fresh) / min(fresh) - 1:.1%}; stored times within {drift:.1%} of fresh"
    )
