"""Compares short guided searches with long random ones on the full space, on a GPU.

    python benchmarks/live_search.py [NUMBER_OF_SHAPES]

Every search starts from an empty database and kernel cache. The winners are then raced together.
"""

import json
import sys
import tempfile

from headline import timed
from repeatability import race

from metasched import Database, Matmul
from metasched.hardware import resolve_target

# Shapes that the prior has not seen.
SHAPES = [
    Matmul(768, 5120, 1280, dtype="bf16", layout="nt"),
    Matmul(48, 7168, 3584, dtype="bf16", layout="nt"),
]
# Searches in one list share a database, so a later one goes on from the earlier.
SEARCHES = [
    ["--strategy evolutionary --trials 32"],
    ["--strategy evolutionary --time 11s"],
    ["--strategy replay-trace --trials 128", "--strategy replay-trace --trials 256"],
]


def compare(workload, target):
    shape = f"{workload.m}x{workload.n}x{workload.k} --dtype {workload.dtype} --layout {workload.layout}"
    winners, notes = {}, {}
    for searches in SEARCHES:
        with tempfile.TemporaryDirectory() as folder:
            for options in searches:
                seconds, output = timed(f"tune {shape} --target cuda {options} --json", folder)
                new = json.loads(output)[0]["new_trials"]
                notes[options] = f"{new} new trials in {seconds:.1f} s, {new / seconds:.1f} a second"
                with Database(f"{folder}/tuning.db") as database:
                    winners[options] = database.best(workload, target)
    times = race(list(winners.values()), seconds=1.0)
    print(f"{workload} on {target}")
    for options, seconds in zip(winners, times, strict=True):
        print(f"  {options}: {seconds * 1e6:.2f} us; {notes[options]}", flush=True)


if __name__ == "__main__":
    for each in SHAPES[: int(sys.argv[1]) if sys.argv[1:] else None]:
        compare(each, resolve_target("cuda"))
