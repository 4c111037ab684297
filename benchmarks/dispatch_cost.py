"""The host's time for a warm `metasched.matmul` beside `torch.mm`, and the time to load a cached kernel.

python benchmarks/dispatch_cost.py cpu | cuda
"""

import statistics
import sys
import tempfile
import time

import numpy as np
import torch

import metasched
from metasched import Matmul

CALLS, ROUNDS = 200, 41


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


def main(device, db):
    # On the CPU a call includes its kernel, so the product is tiny there.
    size, dtype = (512, torch.bfloat16) if device == "cuda" else (4, torch.float32)
    workload = Matmul(size, size, size, dtype=dtype, layout="nt")
    metasched.tune(workload, device, trials=16, db=db)

    loads = []
    for _ in range(9):
        start = time.perf_counter()
        kernel = metasched.load(workload, device, db)
        loads.append((time.perf_counter() - start) * 1e3)
    print(f"{kernel}: loaded in {loads[0]:.1f} ms at first, then {statistics.median(loads[1:]):.1f} ms")

    a, b = (torch.randn(size, size, dtype=dtype, device=device) for _ in range(2))
    b = b.T
    calls = {"torch.mm": lambda: torch.mm(a, b), "metasched.matmul": lambda: metasched.matmul(a, b, db=db)}
    if device == "cpu":
        x, y = a.numpy(), b.numpy()
        calls |= {
            "numpy.matmul": lambda: np.matmul(x, y),
            "on NumPy arrays": lambda: metasched.matmul(x, y, db=db),
        }
    for name, cost in host_microseconds(calls, torch.cuda.synchronize if device == "cuda" else tuple).items():
        print(f"{name}: {cost:.2f} us")


if __name__ == "__main__":
    if sys.argv[1:] not in (["cpu"], ["cuda"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], f"{folder}/tuning.db")
