"""Times queries, export, import and prune on large databases of made-up trials.

    python benchmarks/database_scale.py [--trials 100000 1000000] [--workloads 2000 4] [--queries-only]

It starts its own PostgreSQL server, and needs about 8 GB in the temporary folder for a million trials.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from metasched import Database, Matmul, Status
from metasched.database import schema, writes
from metasched.database.tasks import store_task
from metasched.records import Measurement, Race, RaceEntry, Role, VendorCall
from metasched.target import generic_gpu

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from postgres import Postgres

TARGET = generic_gpu("sm_90a")
TRACE = json.dumps([["SampleCategorical", [], [[64, 128, 256], [0.25, 0.5, 0.25]], ["v1"]]] * 20)
BATCH = 50  # a workload's trials come in runs of this many
RACES = 8000  # in all
# The child measures itself: the figure that the system gives a parent starts from the parent's own size.
COMMAND = """
import atexit, re, runpy, sys
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status())[1], file=sys.stderr))
runpy.run_module("metasched", run_name="__main__")
"""


def made_up_trial(task, number, chance):
    decisions = {"number": number} | {f"choice_{index}": chance.choice([1, 2, 4]) for index in range(8)}
    works = chance.random() < 0.9
    outcome = Measurement(Status.OK, chance.uniform(1e-5, 1e-3), method="graphs") if works else None
    outcome = outcome or Measurement(Status.BUILD_ERROR, error="too much shared memory")
    row = writes.trial_columns("hopper", decisions, TRACE, "evolutionary")
    return task.ids | row | writes.outcome_columns(outcome)


def fill(database, workloads, trials):
    """In bulk, because a commit for each trial would take hours."""
    chance = random.Random(0)
    with database._connections.writing() as connection:
        tasks = [store_task(connection, workload, TARGET) for workload in workloads]
        for first, task in zip(range(0, trials, BATCH), itertools.cycle(tasks)):
            rows = [made_up_trial(task, number, chance) for number in range(first, first + BATCH)]
            connection.execute(schema.trials.insert(), rows)
    database._connections.tidy(shrink=False)
    finalists = [database.fastest_trials(workload, TARGET, 3) for workload in workloads]
    vendor = RaceEntry(2e-5, 3e-5, 1e-3, True, vendor=VendorCall("cuBLAS", Role.DEFAULT))
    with database._connections.writing() as connection:
        for _ in range(min(RACES // len(workloads), 100)):
            for task, records in zip(tasks, finalists, strict=True):
                entries = [
                    RaceEntry(chance.uniform(1e-5, 2e-5), 3e-5, 1e-3, True, each.id) for each in records
                ]
                race = Race((*entries, vendor), "graphs", trials // len(workloads), {"vendor": "13"})
                writes.insert_race(connection, task, race, datetime.now(UTC))
    database._connections.tidy(shrink=False)


def time_calls(label, call, workloads, repeats):
    chance, times = random.Random(1), []
    for _ in range(repeats + 1):
        workload, start = chance.choice(workloads), time.perf_counter()
        call(workload)
        times.append(1e3 * (time.perf_counter() - start))
    median, worst = statistics.median(times[1:]), max(times[1:])
    print(f"  {label:<34}{median:9.1f} ms median, {worst:.1f} ms at worst of {repeats}", flush=True)


def time_command(db, *arguments, label=None):
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", COMMAND, "db", *map(str, arguments)],
        env=os.environ | {"METASCHED_DB": db},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    seconds = time.perf_counter() - start
    if done.returncode:
        raise SystemExit(done.stderr)
    label = f"db {label or ' '.join(map(str, arguments))}"
    print(f"  {label:<34}{seconds:9.2f} s, {int(done.stderr.split()[-1]) >> 10} MiB", flush=True)


def time_queries(db, workloads):
    with Database(db) as database:
        calls = {
            "best": (200, lambda w: database.best(w, TARGET)),
            "fastest_trials": (50, lambda w: database.fastest_trials(w, TARGET, 32)),
            "unverified_trials": (10, lambda w: database.unverified_trials(w, TARGET, 32)),
            "kernel_keys": (10, lambda w: database.kernel_keys(w, TARGET)),
            "count_trials": (10, lambda w: database.count_trials(w, TARGET)),
            "trials, 100 of one workload": (10, lambda w: database.trials(w, TARGET, limit=100)),
            "trials, 100 of all": (10, lambda _: database.trials(after=50_000, limit=100)),
            "best_records, 100": (10, lambda _: database.best_records(limit=100)),
            "stats of one workload": (10, lambda w: database.stats(w, TARGET)),
            "stats of all": (3, lambda _: database.stats(target=TARGET)),
            "workloads": (3, lambda _: database.workloads(TARGET)),
        }
        for label, (repeats, call) in calls.items():
            time_calls(label, call, workloads, repeats)
    time_command(db, "best")
    time_command(db, "best", "--json")
    time_command(db, "stats")


def measure(new_database, folder, trials, count, queries_only):
    workloads = [Matmul(16 * (1 + index), 4096, 4096, dtype="bf16", layout="nt") for index in range(count)]
    with Database(db := new_database()) as database:
        fill(database, workloads, trials)
    time_queries(db, workloads)
    if queries_only:
        return
    time_command(db, "list")
    time_command(db, "export", file := folder / "all.jsonl", label="export")
    time_command(copy := new_database(), "import", file, label="import")
    with Database(copy) as database:
        if (found := sum(each.trials for each in database.stats())) != trials:
            raise SystemExit(f"{found} of {trials} trials arrived")
    time_command(copy, "prune", "--keep", 10)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--workloads", type=int, nargs="+", default=[2000, 4])
    parser.add_argument(
        "--backends", nargs="+", choices=["sqlite", "postgresql"], default=["sqlite", "postgresql"]
    )
    parser.add_argument("--queries-only", action="store_true", help="skip list, export, import and prune")
    options = parser.parse_args()
    for trials, count, backend in itertools.product(options.trials, options.workloads, options.backends):
        print(f"{backend}: {trials:,} trials of {count:,} workloads", flush=True)
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            new_database = (str(folder / f"{number}.db") for number in itertools.count()).__next__
            if backend == "postgresql":  # with the settings that it ships with
                new_database = stack.enter_context(Postgres(fsync="on", shared_buffers="128MB")).new_database
            measure(new_database, folder, trials, count, options.queries_only)


if __name__ == "__main__":
    main()
