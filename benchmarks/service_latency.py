"""Times the server and the report on made-up trials in SQLite, and a CPU job's resuming and cancelling.

python benchmarks/service_latency.py [--workloads 2000] [--trials 100000]
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from database_scale import fill

from metasched import Database, Matmul
from metasched.report import whole_page

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from servers import Server


def timed(label, call, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = call()
        times.append(1e3 * (time.perf_counter() - start))
    size = f", {len(result) / 1e3:,.0f} kB" if isinstance(result, str) else ""
    print(f"{label:<44}{statistics.median(times):9,.0f} ms{size}", flush=True)
    return result


def get(server, path):
    answer = server.ask("GET", path)
    if answer.status != 200:
        raise SystemExit(answer.text)
    return answer.text


def next_trial(server, job, attempt):
    """Once that attempt has stored one."""
    before = (server.client.job(job)["progress"] or {"trials": 0})["trials"]
    for update in server.client.follow(job):
        if (
            update["attempts"] == attempt
            and update["progress"]
            and update["progress"]["trials"] > before + attempt - 1
        ):
            return
    raise SystemExit(f"the job ended: {update['error']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, default=2000)
    parser.add_argument("--trials", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with Database(db := f"{folder}/tuning.db") as database:
            fill(
                database,
                [Matmul(1 + m, 4096, 4096, dtype="bf16") for m in range(options.workloads)],
                options.trials,
            )
            timed("saved report, without sources", lambda: whole_page(database, sources=0))
        with Server(db, "--target", "cpu") as server:
            key = re.search(r'"key":"([^"]+)"', timed("live report", lambda: get(server, "/"), 3))[1]
            timed("a workload's details", lambda: get(server, f"/report/{key}"), 11)
            for path in ("/v1/best", "/v1/trials"):
                timed(f"{path}, 100 records", lambda path=path: get(server, path), 11)
            job = timed("submit", lambda: server.client.submit(Matmul(64, 64, 64), "cpu", trials=5000))["id"]
            timed("from there to the first trial", lambda: next_trial(server, job, 1))
            server.kill()
            timed(
                "from kill -9 to new trials, with a 15 s lease",
                lambda: (server.start(), next_trial(server, job, 2)),
            )
            if timed("cancel a running job", lambda: server.client.cancel(job))["state"] != "cancelled":
                raise SystemExit("the job did not stop")


if __name__ == "__main__":
    main()
