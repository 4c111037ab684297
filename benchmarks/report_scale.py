"""Times `metasched report` and the live page on a SQLite database of made-up workloads.

    python benchmarks/report_scale.py [--workloads 20000] [--trials 8] [--db FILE]

Each workload has a race of three finalists and the vendor. The file of `--db` is kept, and used again.
"""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from database_scale import TARGET, made_up_trial

from metasched import Database, Matmul
from metasched.database import schema, writes
from metasched.database.histories import revision
from metasched.database.tasks import store_task
from metasched.records import Race, RaceEntry, Role, VendorCall
from metasched.report import live_page


def fill(database, workloads, trials):
    chance, rows = random.Random(0), []
    vendor = RaceEntry(2e-5, 3e-5, 1e-3, True, vendor=VendorCall("cuBLAS", Role.DEFAULT))
    with database._connections.writing() as connection:
        for number in range(workloads):
            task = store_task(connection, Matmul(1 + number, 4096, 4096, dtype="bf16"), TARGET)
            rows = rows or [made_up_trial(task, each, chance) for each in range(trials)]
            connection.execute(schema.trials.insert(), [row | task.ids for row in rows])
            ids = range(number * trials + 1, (number + 1) * trials + 1)[:3]
            entries = [RaceEntry(chance.uniform(1e-5, 3e-5), 3e-5, 1e-3, True, each) for each in ids]
            race = Race((*entries, vendor), "graphs", trials, {"vendor": "13"})
            writes.insert_race(connection, task, race, datetime.now(UTC))
    database._connections.tidy(shrink=False)


def timed(label, work):
    """CPU time too, since other programs may share the machine."""

    def clocks():
        usage = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
        return time.perf_counter(), sum(each.ru_utime + each.ru_stime for each in usage)

    before = clocks()
    work()
    wall, cpu = (end - start for start, end in zip(before, clocks(), strict=True))
    print(f"{label:<34}{wall:8.2f} s, and {cpu:.2f} s of CPU", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, default=20_000)
    parser.add_argument("--trials", type=int, default=8, help="for each workload")
    parser.add_argument("--db")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        db, page = options.db or f"{folder}/tuning.db", Path(folder, "report.html")
        with Database(db) as database:
            if not database.trials(limit=1):
                fill(database, options.workloads, options.trials)
            # Made-up kernels have no source to build.
            command = [sys.executable, "-m", "metasched", "report", "--sources", "0", "--db", db, "-o", page]
            timed("metasched report --sources 0", lambda: subprocess.run(command, check=True))
            print(f"its page has {page.stat().st_size / 2**20:.1f} MiB")
            timed("the live page", lambda: live_page(database))
            timed("a look for changes", lambda: revision(database))


if __name__ == "__main__":
    main()
