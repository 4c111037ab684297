"""Tunes one shape five times, each from an empty database and with its own seed, then races the winners.

python benchmarks/repeatability.py cpu | cuda [STRATEGY]
"""

import statistics
import sys
from contextlib import closing

import metasched
from metasched import Matmul
from metasched.kinds.matmul.baselines import default_calls
from metasched.measure.race import race_seconds
from metasched.measure.runner_client import RunnerClient
from metasched.workers.builder_pool import build_record

WORKLOADS = {"cpu": Matmul(512, 512, 512), "cuda": Matmul(2048, 2048, 2048, dtype="bf16", layout="nt")}


def race(records, repeats=1):
    """Their times and the vendor's, from a race like a search's last, in a new runner.

    With `repeats`, the medians of that many races.
    """
    workload, target = records[0].workload, records[0].target
    sources = [*map(build_record, records), default_calls(workload, target)[0]]
    keys, seconds = range(len(sources)), race_seconds(target.kind)
    with closing(RunnerClient(target)) as runner:
        for key, source in enumerate(sources):
            if error := runner.enter(workload, key, source).error:
                raise SystemExit(error)
        races = [runner.race(workload, keys, seconds, final=True)[0] for _ in range(repeats)]
    *ours, vendor = (statistics.median(entries[key].seconds for entries in races) for key in keys)
    return ours, vendor


def repeat(kind, strategy=None):
    winners = [
        metasched.tune(WORKLOADS[kind], kind, strategy, seed=seed, db=":memory:").best for seed in range(5)
    ]
    times, vendor = race(winners)
    pairs = list(zip(winners, times, strict=True))
    print(f"{winners[0].workload} on {winners[0].target}, {winners[0].strategy}")
    for record, fresh in pairs:
        print(
            f"  stored {record.seconds * 1e6:.2f} us, {record.speedup:.3f}x; "
            f"fresh {fresh * 1e6:.2f} us, {vendor / fresh:.3f}x"
        )
    drift = max(abs(record.seconds / fresh - 1) for record, fresh in pairs)
    # A machine whose speed drifts moves the vendor's time too, so the ratios tell that from a bad timer.
    ratio_drift = max(abs(record.speedup * fresh / vendor - 1) for record, fresh in pairs)
    vendors = [vendor, *(record.baseline.seconds for record in winners)]
    print(f"the vendor's one call took from {min(vendors) * 1e6:.2f} to {max(vendors) * 1e6:.2f} us")
    print(f"the winners are within {max(times) / min(times) - 1:.1%} of each other")
    print(f"stored times are within {drift:.1%} of fresh ones, and stored speed-ups within {ratio_drift:.1%}")


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] not in WORKLOADS:
        sys.exit(__doc__)
    repeat(*sys.argv[1:])
