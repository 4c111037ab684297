"""Whole models on transformers' own classes, before and after `optimize` and the compile backend.

python benchmarks/models.py ROW... | cpu

GPU rows use random weights in bf16. Those that are compiled run under a CUDA graph, against the faster of
Inductor's modes. The rows of one command are prepared side by side, in 15 GB each, and are timed in turn.
CPU rows download real models, and run them eagerly, one after another. Every row checks the outputs.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from functools import partial

import side_by_side
from model_rows import AGAINST_INDUCTOR, CPU_ROWS, GPU_ROWS, begin

from metasched.hardware import usable_cpus


def together(rows, options):
    main, rivals = {}, []
    for row in rows:
        has_rival = row in AGAINST_INDUCTOR and row not in options.only_default
        mine, theirs = multiprocessing.Pipe() if has_rival else (None, None)
        main[row] = partial(begin, row, options, mine)
        rivals += [partial(begin, row, options, theirs, True)] * has_rival
    for name, share in (("METASCHED_BUILDERS", 2), ("TORCHINDUCTOR_COMPILE_THREADS", 3)) * (len(rows) > 1):
        os.environ.setdefault(name, str(max(1, usable_cpus() // min(len(rows), share))))
    return side_by_side.run(main, rivals, options.start + options.seconds)


def table(options):
    yield from together([row for row in options.rows if row in GPU_ROWS], options)
    for row in CPU_ROWS:
        if row in options.rows or "cpu" in options.rows:
            yield row, begin(row, options)


if __name__ == "__main__":
    names = [*GPU_ROWS, *CPU_ROWS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("rows", nargs="+", choices=["cpu", *names], metavar="ROW", help=", ".join(names))
    add("--db", help="by default an empty one")
    add("--trials", type=int, default=24, help="for each workload of a compiled graph")
    add("--time", help="for `optimize`: 150s for every-length, and 45s for a CPU row")
    add("--seconds", type=float, default=900, help="after which a GPU row that is not ready is given up")
    add("--layers", type=int, default=8, help="of Llama")
    add("--only-default", nargs="+", default=[], metavar="ROW", help="leaves out these rows' max-autotune")
    add("--kernels", type=int, default=0, metavar="COUNT", help="lists the slowest kernels of each side")
    add("--alone", type=float, metavar="SECONDS", help="also runs each side by itself for so long, twice")
    add("--miniature", action="store_true", help="tries the GPU rows on the CPU, in tiny sizes")
    given, lines = parser.parse_args(namespace=argparse.Namespace(start=time.monotonic())), []
    with tempfile.TemporaryDirectory() as folder:
        given.db = given.db or f"{folder}/models.db"
        for row, line in table(given):
            lines.append(f"{row}: {line}")
            print(f"[{time.monotonic() - given.start:3.0f} s] {lines[-1]}", flush=True)
    print("", *lines, sep="\n")
    raise SystemExit(any(": failed" in each for each in lines))
