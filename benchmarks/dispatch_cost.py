"""What `metasched.matmul` costs the host: a first call from a bundle, a hit, a miss and a new untuned M.

python benchmarks/dispatch_cost.py cpu | cuda
"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch

import metasched
from metasched import Database, Matmul
from metasched.records import Race, Role
from metasched.torch import TunedLinear

CALLS, ROUNDS = 200, 41
FIRST_CALL = """
import time
{setup}
a @ b
start = time.perf_counter()
import metasched
metasched.matmul(a, b, db={bundle!r})
elapsed = time.perf_counter() - start
assert metasched.coverage()[0].kernel
print(elapsed)
"""


def host_microseconds(calls, wait):
    """On a GPU the launches are queued faster than they can fill the queue, so no call waits."""
    samples = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            wait()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            samples[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: statistics.median(found) for name, found in samples.items()}


def tune_to_win(workload, device, db):
    """A hit is to run our kernel, so the library is taken out of the race."""
    result = metasched.tune(workload, device, trials=8, db=db)
    ours = Race((result.race.fastest(Role.GENERATED),), result.race.method, result.trials, {})
    with Database(db) as database:
        database.add_race(workload, result.target, ours)


def first_call(setup, bundle):
    command = [sys.executable, "-c", FIRST_CALL.format(setup=setup, bundle=bundle)]
    # An installed package has its bytecode, which the first run writes here.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return statistics.median(float(subprocess.check_output(command, env=environment)) for _ in range(3))


def main(device, folder):
    # On the CPU a call includes its kernel, so the product is tiny there.
    size, dtype = (512, torch.bfloat16) if device == "cuda" else (4, torch.float32)
    db, bundle = f"{folder}/tuning.db", f"{folder}/kernels.zip"
    tune_to_win(Matmul(size, size, size, dtype=dtype, layout="nt"), device, db)
    metasched.bundle(bundle, db=db)

    setups = {
        "PyTorch": f"import torch; a = torch.ones({size}, {size}, dtype={dtype}, device='{device}'); b = a.T"
    }
    if device == "cpu":
        setups["NumPy"] = f"import numpy; a = numpy.ones(({size}, {size}), 'f'); b = a.T"
    for name, setup in setups.items():
        print(f"import and first call from a bundle, after {name}: {first_call(setup, bundle):.3f} s")

    a, weight, other = (
        torch.randn(rows, size, dtype=dtype, device=device) for rows in (size, size, 2 * size)
    )
    ours, calls = functools.partial(metasched.matmul, db=db), {}
    for case, w in {"hit": weight, "miss": other}.items():
        plain, tuned = (kind(size, len(w), False, device, dtype) for kind in (torch.nn.Linear, TunedLinear))
        tuned.db = db
        pairs = {"torch.matmul": (torch.matmul, ours, a, w.T), "nn.Linear": (plain, tuned, a)}
        if device == "cpu":
            pairs["numpy.matmul"] = np.matmul, ours, a.numpy(), w.numpy().T
        for name, (library, replacement, *operands) in pairs.items():
            calls[f"{case}: {name}"] = functools.partial(library, *operands)
            calls[f"{case}: in place of {name}"] = functools.partial(replacement, *operands)
    with torch.no_grad():
        for name, cost in host_microseconds(
            calls, torch.cuda.synchronize if device == "cuda" else tuple
        ).items():
            print(f"{name}: {cost:.2f} us")

    extra, rows = [], torch.randn(size + 300, size, dtype=dtype, device=device)
    for m in range(size + 1, size + 300):
        x, w = rows[:m], other.T
        x @ w  # cuBLAS chooses its own kernel for a new M, which is not our time
        start = time.perf_counter()
        ours(x, w)
        extra.append(time.perf_counter() - start)
    print(f"a new untuned M, with the library's call: {statistics.median(extra) * 1e3:.3f} ms")


if __name__ == "__main__":
    if sys.argv[1:] not in (["cpu"], ["cuda"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], scratch)
