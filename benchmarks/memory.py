"""The private memory of the tuner, its builders and its runner over a long search.

python benchmarks/memory.py [--target cuda] [--trials 2000] [--shape 96x96x96]
"""

import argparse
import os
import re
import tempfile
from collections import Counter
from pathlib import Path

import metasched
from metasched.workers.imports import keep_torch_out
from metasched.workload import parse_shape

ROLES = {"builder": "compiler.builder:Builder", "runner": "measure.runner:Runner"}


def private_mebibytes() -> dict[str, float]:
    """Of this process, and of the largest worker of each kind."""
    sizes = dict.fromkeys(["tuner", *ROLES], 0.0)
    for process in Path("/proc").glob("[0-9]*"):
        try:
            status, command = (process / "status").read_text(), (process / "cmdline").read_text()
        except (OSError, ValueError):
            continue
        numbers = {
            name: int(value) for name, value in re.findall(r"(?m)^(Pid|PPid|RssAnon):\s*(\d+)", status)
        }
        roles = [
            role for role, factory in ROLES.items() if factory in command and numbers["PPid"] == os.getpid()
        ]
        for role in ["tuner"] if numbers["Pid"] == os.getpid() else roles:
            sizes[role] = max(sizes[role], numbers.get("RssAnon", 0) / 1024)
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="auto")
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--shape", default="96x96x96")
    parser.add_argument("--strategy")
    arguments = parser.parse_args()
    keep_torch_out()

    done = Counter[str]()

    def show(progress: metasched.Progress) -> None:
        if progress.trial:
            done.update(trials=1, failures=progress.trial.error is not None)
            if done["trials"] % max(1, arguments.trials // 20) == 0:
                sizes = "".join(f"{size:9.1f}" for size in private_mebibytes().values())
                print(f"{done['trials']:6}{sizes}{done['failures']:9}", flush=True)

    print("trials    tuner  builder   runner failures   (MiB)")
    m, n, k = parse_shape(arguments.shape)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["METASCHED_CACHE"] = folder  # so that every kernel is built
        with metasched.Tuner(arguments.target, f"{folder}/tuning.db") as tuner:
            while (missing := arguments.trials - done["trials"]) > 0:
                tuner.tune(metasched.Matmul(m, n, k), arguments.strategy, missing, progress=show)
                m += 16  # its spaces held too few kernels


if __name__ == "__main__":
    main()
