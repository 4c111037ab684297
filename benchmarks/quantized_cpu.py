"""Tunes one CPU product in float32 and with packed weights, then times the winners in turn.

python benchmarks/quantized_cpu.py [MxNxK] [--formats int4:g128 int8] [--trials 12]
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack, closing

import metasched
from metasched import Matmul
from metasched.hardware import host_cpu
from metasched.measure.harness import open_harness
from metasched.records import Timing
from metasched.workload import parse_shape
from metasched.workload.formats import FORMATS

ROUNDS = 15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="1x4096x4096")
    parser.add_argument("--formats", nargs="+", default=list(FORMATS))
    parser.add_argument("--trials", type=int, default=12)
    given, target = parser.parse_args(), host_cpu()
    sizes = parse_shape(given.shape)
    workloads = [Matmul(*sizes, layout="nt")]
    workloads += [Matmul(*sizes, dtype="bf16", layout="nt", weights=name) for name in given.formats]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        with metasched.Tuner(target, db := f"{folder}/tuning.db") as tuner:
            for workload in workloads:
                tuner.tune(workload, trials=given.trials)
        timers = {}
        for workload in workloads:
            harness = stack.enter_context(closing(open_harness(workload, target)))
            kernel = metasched.load(workload, target, db, vendor=False)
            timers[workload] = harness.timer(kernel.executable, 0.05, Timing.IN_CONTEXT)
        rounds = [[timer.sample() for timer in timers.values()] for _ in range(ROUNDS)]
    print(target)
    medians = [statistics.median(samples) for samples in zip(*rounds, strict=True)]
    for workload, seconds in zip(workloads, medians, strict=True):
        print(f"{workload.weights or 'float32':10} {seconds * 1e3:8.3f} ms {medians[0] / seconds:6.2f}x")


if __name__ == "__main__":
    main()
