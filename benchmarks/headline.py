"""Times whole commands as a user meets them: an empty database, an empty kernel cache, a new process.

python benchmarks/headline.py gpu | cpu | sampling | startup | refusals
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TUNINGS = {
    "gpu": "4096x4096x4096 --dtype bf16 --layout nt --target cuda",
    "cpu": "512x512x512 --target cpu",
}


def timed(arguments, folder, exit_code=0):
    # These two pin OpenBLAS to older code, which would flatter our kernels.
    environment = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    environment |= {"METASCHED_DB": f"{folder}/tuning.db", "METASCHED_CACHE": folder}
    command = [sys.executable, "-m", "metasched", *arguments.split()]
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode != exit_code:
        sys.exit(f"metasched {arguments} exited with {done.returncode}: {done.stderr[-2000:]}")
    return time.perf_counter() - start, done.stdout


def tuning(which, folder):
    seconds, output = timed(f"tune {TUNINGS[which]} --strategy replay-trace --trials 64 --json", folder)
    (result,) = json.loads(output)
    best, baseline = result["best"], result["baseline"]
    print(
        f"{result['target']}: {best['space']} {best['seconds'] * 1e6:.1f} us, "
        f"{baseline['name']} {baseline['seconds'] * 1e6:.1f} us, "
        f"{result['speedup']:.3f}x; {seconds:.1f} s in all"
    )


def sampling(_which, _folder):
    from metasched import Matmul
    from metasched.hardware import host_cpu
    from metasched.strategies import ReplayTrace, TuneContext

    contexts = {n: TuneContext.create(Matmul(512, 512, 512), host_cpu(), ["cpu_packed"], n) for n in (1, 2)}
    rates = {threads: [] for threads in contexts}
    for _ in range(9):
        for threads, context in contexts.items():
            strategy = ReplayTrace()
            strategy.initialize(context)
            strategy.pre_tuning(64, 64)
            start = time.perf_counter()
            count = len(strategy.generate_measure_candidates())
            rates[threads].append(count / (time.perf_counter() - start))
    one, two = (statistics.median(rates[threads]) for threads in contexts)
    print(f"candidates a second: {one:.0f} with 1 thread, {two:.0f} with 2; {two / one:.2f}x")


def startup(_which, folder):
    timed("tune 64x64x64 --target cpu --trials 8", folder)
    for arguments in ("--help", "db best"):
        print(
            f"metasched {arguments}: {statistics.median(timed(arguments, folder)[0] for _ in range(9)):.2f} s"
        )


def refusals(_which, folder):
    files = {
        "empty": b"",
        "binary": os.urandom(1 << 20),
        "huge": b"1x1x1\n" * (10 << 20),
        "long": b"1x1x1\n" * (2 << 20),
        "long.json": b"[" + b"[1,1,1]," * (1 << 20) + b"[1,1,1]]",
        "one_line": b"x" * (15 << 20),
    }
    for name, content in files.items():
        Path(folder, name).write_bytes(content)
    shapes = ["0x4x4", "4x-4x4", "4.5x4x4", f"{10**20}x4x4", "400000x400000x8"]
    options = [f"4x4x4 --{name} nonsense" for name in ("dtype", "layout", "epilogue")]
    commands = [
        f"tune {each}" for each in (*shapes, *options, *(f"--from {folder}/{name}" for name in files))
    ]
    commands += [f"db import {folder}/{name}" for name in ("binary", "huge", "one_line")]
    for seconds, command in sorted((timed(each, folder, exit_code=2)[0], each) for each in commands):
        print(f"{seconds:.2f} s  metasched {command.replace(folder + '/', '')}")


if __name__ == "__main__":
    benchmarks = {
        "gpu": tuning,
        "cpu": tuning,
        "sampling": sampling,
        "startup": startup,
        "refusals": refusals,
    }
    if not sys.argv[1:] or not set(sys.argv[1:]) <= benchmarks.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            benchmarks[name](name, scratch)
