"""Tunes the rows of shape files into one database, several at a time, for the benchmarks that then race them.

python benchmarks/tune_suites.py DB FILE... [--trials 64] [--processes 5]

One search leaves the host's cores idle while it races. These take turns on the GPU, and compile meanwhile.
"""

import argparse
import multiprocessing
import os
import time

import side_by_side

import metasched
from metasched.hardware import usable_cpus
from metasched.workers.worker import Worker


def tune_some(workloads, options, start):
    side_by_side.alone_on_the_gpu(Worker, "follow_up", side_by_side.uses_the_gpu)
    side_by_side.alone_on_the_gpu(Worker, "call", lambda _, method, *rest: method == "prepare")
    with metasched.Tuner(options.target, options.db) as tuner:
        for workload in iter(workloads.get, None):
            try:
                result = tuner.tune(workload, trials=options.trials)
                outcome = (
                    f"{result.best.space} {result.best.seconds * 1e6:.1f} us | {result.speedup or 0:.3f}x"
                )
            except metasched.MetaschedError as error:
                outcome = f"failed: {error}"
            print(f"[{time.monotonic() - start:3.0f} s] {workload} | {outcome}", flush=True)


def tune_together(rows, options):
    context, start = multiprocessing.get_context("spawn"), time.monotonic()
    workloads = context.SimpleQueue()
    os.environ.setdefault("METASCHED_BUILDERS", str(-(-2 * usable_cpus() // options.processes)))
    with side_by_side.shared_locks():
        arguments = (workloads, options, start)
        processes = [context.Process(target=tune_some, args=arguments) for _ in range(options.processes)]
        for process in processes:
            process.start()
        for each in [*rows, *[None] * len(processes)]:
            workloads.put(each)
        for process in processes:
            process.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("db")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--processes", type=int, default=5)
    parser.add_argument("--target", default="cuda")
    given = parser.parse_args()
    tune_together([row.workload for file in given.files for row in metasched.read_shapes(file)], given)
