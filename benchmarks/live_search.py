"""Compares guided and random searches on the full space, for shapes that the prior has not seen.

    python benchmarks/live_search.py cuda | cpu [NUMBER_OF_SHAPES]

Every search starts from an empty database and is resumed to each larger budget. All the winners of a shape
then run one race.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict

from headline import timed
from repeatability import race

from metasched import Database, Matmul, Tuner

SHAPES = {
    "cuda": [
        Matmul(768, 5120, 1280, dtype="bf16", layout="nt"),
        Matmul(48, 7168, 3584, dtype="bf16", layout="nt"),
        Matmul(3, 2560, 10240, dtype="f16", layout="nt"),
        Matmul(2500, 3500, 1500, dtype="f16"),
        Matmul(256, 256, 80, batch=64, dtype="bf16", layout="nt"),
        Matmul(1536, 1536, 768),
    ],
    "cpu": [Matmul(384, 768, 512), Matmul(12, 2048, 1024, layout="nt"), Matmul(250, 330, 700, dtype="f64")],
}
BUDGETS = {"evolutionary": (32, 64), "replay-trace": (64, 128, 256)}
QUICK = "--strategy evolutionary --time 15s"


def searches(tuner, workload):
    """Each one's name, winner, trials and seconds. The seconds count only its own race."""
    for strategy, budgets in BUDGETS.items():
        with Database(":memory:") as tuner.database:
            searching = 0.0
            for trials in budgets:
                result, racing = tune(tuner, workload, strategy, trials)
                yield f"{strategy}, {trials}", result.best, result.trials, searching + result.elapsed
                searching += result.elapsed - racing
    with tempfile.TemporaryDirectory() as folder:
        shape = f"{workload.shape_text} --batch {workload.batch} --dtype {workload.dtype}"
        command = f"tune {shape} --layout {workload.layout} --target {tuner.target.kind} {QUICK} --json"
        seconds, output = timed(command, folder)
        with Database(f"{folder}/tuning.db") as tuner.database:
            best = tuner.database.best(workload, tuner.target)
            yield f"a new process, {QUICK}", best, json.loads(output)[0]["trials"], seconds
            result, _ = tune(tuner, workload, "evolutionary", 256)
            yield "that, resumed to 256", result.best, result.trials, seconds + result.elapsed


def tune(tuner, workload, strategy, trials):
    """The result, and how long its race took."""
    moments = []
    result = tuner.tune(workload, strategy, trials, progress=lambda _: moments.append(time.monotonic()))
    return result, time.monotonic() - moments[-1] if moments else 0.0


def compare(kind, count=None):
    found = defaultdict(list)
    with Tuner(kind, ":memory:") as tuner:
        tuner.tune(Matmul(64, 64, 64), "evolutionary", 16)  # so that no search pays for starting workers
        for workload in SHAPES[kind][: count and int(count)]:
            names, winners, trials, spent = zip(*searches(tuner, workload), strict=True)
            times, vendor = race(winners, repeats=3)
            print(f"{workload} on {tuner.target}: {min(times) * 1e6:.2f} us, {vendor / min(times):.2f}x")
            for name, *figures in zip(
                names, [each / min(times) for each in times], trials, spent, strict=True
            ):
                found[name].append(figures)
                print(line(name, *figures), flush=True)
    print("geometric means")
    for name, rows in found.items():
        print(line(name, *map(statistics.geometric_mean, zip(*rows, strict=True))))


def line(name, ratio, trials, seconds):
    return f"  {name}: {ratio - 1:.1%} behind the fastest; {trials:.0f} trials in {seconds:.1f} s"


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] not in SHAPES:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as os.environ["METASCHED_CACHE"]:
        compare(*sys.argv[1:])
