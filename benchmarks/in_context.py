"""Do stored speed-ups show in a PyTorch program? Each call here follows one of PyTorch's own kernels.

python benchmarks/in_context.py cuda|cpu DB [stored] [alone] [ranges] [profile]

stored   every tuned workload of one M: its stored speed-up beside those measured here, on three sets of
         tensors; on a GPU also that of a plain burst, which has no pauses and no larger kernels between
alone    the same on a GPU that runs nothing but one side, for long enough to settle at its power limit
ranges   every tuned range through `metasched.matmul`, at values of M that were raced and that were not;
         at M = 1 also against the winner of a new search for one row
profile  each kernel and PyTorch's once, for `ncu --profile-from-start off --clock-control none`
"""

import math
import random
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial

import model_timing
import torch
import torch.nn.functional as F

import metasched
from metasched import Database

ROUNDS = {"cuda": 21, "cpu": 11}
ROTATED_BYTES = 240 << 20


def gpu_sampler(call, sets, other, launches):
    call(*sets[0])
    graph, count = torch.cuda.CUDAGraph(), len(sets) * -(-launches // len(sets))
    with torch.cuda.graph(graph):
        for index in range(count):
            other.add_(1)
            call(*sets[index % len(sets)])

    def sample():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay(), start.record(), graph.replay(), end.record(), end.synchronize()
        return start.elapsed_time(end) / 1e3 / count

    return sample


def in_a_program(sample, large):
    """After a kernel of many blocks, and with a pause that keeps the card under its power limit."""
    start = time.monotonic()
    large.sum(1)
    seconds = sample()
    time.sleep(time.monotonic() - start)
    return seconds


def cpu_sampler(call, sets, other):
    """The whole loop is timed, so a call that disturbs the next operator pays for it."""
    call(*sets[0])

    def sample():
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < 0.03:
            other.add_(1)
            call(*sets[count % len(sets)])
            count += 1
        return (time.perf_counter() - start) / count

    return sample


def samplers(calls, sets, device, launches=32):
    """The last is that of PyTorch's kernel by itself."""
    other = torch.zeros(4096 if device == "cuda" else 1 << 17, device=device)
    sampler = partial(gpu_sampler, launches=launches) if device == "cuda" else cpu_sampler
    return [sampler(call, sets, other) for call in calls] + [sampler(tuple, [()] * 128, other)]


def medians(timers, rounds):
    *times, spacer = model_timing.race(dict(enumerate(timers)), rounds).values()
    return [each - spacer for each in times]


def race(calls, sets, device, launches=32):
    timers = samplers(calls, sets, device, launches)
    if device == "cuda":
        large = torch.zeros(1 << 16, 1024, device=device)
        timers = [partial(in_a_program, each, large) for each in timers]
    return medians(timers, ROUNDS[device])


def operand_sets(workload, device):
    dtype, names = getattr(torch, workload.dtype), [name for name in workload.operands if name != "c"]
    count = min(128, -(-ROTATED_BYTES // sum(workload.operands[name].data_bytes for name in names)))
    return [
        [
            torch.empty(workload.operands[name].shape, device=device, dtype=dtype).uniform_(-1, 1)
            for name in names
        ]
        for _ in range(count)
    ]


def as_multiplied(workload, a, b):
    return [x.mT if workload.transposed(name) else x for name, x in zip("ab", (a, b), strict=True)]


def library_call(workload):
    def call(a, b, bias=None):
        a, b = as_multiplied(workload, a, b)
        return a @ b if bias is None else F.linear(a, b.mT, bias)

    def with_relu(a, b, bias):
        a, b = as_multiplied(workload, a, b)
        return torch._addmm_activation(bias, a, b) if a.is_cuda else F.linear(a, b.mT, bias).relu_()

    return with_relu if "relu" in workload.epilogue else call


def comparable(workload):
    """Whether PyTorch has one call for it."""
    plain = workload.in_type.is_float and workload.dtype == workload.out_dtype and not workload.precision
    return plain and workload.epilogue in ((), ("bias",), ("bias", "relu")) and not workload.invariant


def kernel_call(workload, device, db):
    kernel = metasched.load(workload, device, db, vendor=False)
    return lambda a, b, *bias: kernel(a, b, **dict(zip(["bias"], bias, strict=False)))


def dispatched_call(workload, db):
    return lambda a, b, bias=None: metasched.matmul(*as_multiplied(workload, a, b), bias=bias, db=db)


def raced(records, device, db):
    """The records of one M that have a baseline, each with PyTorch's call and ours."""
    for record in (each for each in records if each.speedup and not each.workload.min_m):
        yield record, [library_call(record.workload), kernel_call(record.workload, device, db)]


def stored(records, device, db):
    print("workload | stored | measured | over stored: their median | a burst | PyTorch's time, ours")
    for record, calls in raced(records, device, db):
        workload, launches = record.workload, min(32, math.ceil(0.002 / record.seconds))
        sets = [operand_sets(workload, device) for _ in range(3)]
        times, burst = [race(calls, each, device, launches) for each in sets], "-"
        if device == "cuda":
            theirs, own = medians(samplers(calls, sets[0], device, launches=8), rounds=11)
            burst = f"{theirs / own / record.speedup:.3f}"
        gains = [theirs / own for theirs, own in times]
        drifts = f"{times[1][0] / record.baseline.seconds:.3f} {times[1][1] / record.seconds:.3f}"
        measured, ratio = " ".join(f"{each:.3f}" for each in gains), statistics.median(gains) / record.speedup
        print(f"{workload} | {record.speedup:.3f} | {measured} | {ratio:.3f} | {burst} | {drifts}")


def alone(records, device, db):
    print("workload | stored | each alone | over stored: PyTorch's time, ours")
    for record, calls in raced(records, device, db):
        *timers, spacer = samplers(calls, operand_sets(record.workload, device), device, launches=16)
        settled = model_timing.alone(dict(enumerate(timers)), seconds=0.6).values()
        between = statistics.median(spacer() for _ in range(5))
        theirs, own = (each - between for each in settled)
        drifts = f"{theirs / record.baseline.seconds:.3f} {own / record.seconds:.3f}"
        print(f"{record.workload} | {record.speedup:.3f} | {theirs / own:.3f} | {drifts}")


def ranges(records, device, db):
    for workload in (each.workload for each in records if each.workload.min_m):
        rows, gains = range(workload.min_m, workload.m + 1), {}
        for m in sorted({rows[0], rows[1], rows[-1], *random.Random(0).sample(rows, min(len(rows), 6))}):
            one = replace(workload, m=m, min_m=None)
            calls = [library_call(one), dispatched_call(one, db)]
            theirs, own = race(calls, operand_sets(one, device), device)
            gains[m] = theirs / own
        print(
            f"{workload} | least {min(gains.values()):.3f} |",
            *(f"{m}: {each:.2f}" for m, each in gains.items()),
        )
        if rows[0] == 1:
            against_its_own_search(replace(workload, m=1, min_m=None), device, db)


def against_its_own_search(workload, device, db):
    with tempfile.TemporaryDirectory() as folder:
        baseline = {"baseline": "pytorch"} if device == "cpu" else {}
        metasched.tune(workload, target=device, db=(other := f"{folder}/own.db"), seed=1, **baseline)
        calls = [dispatched_call(workload, each) for each in (db, other)]
        of_range, own = race(calls, operand_sets(workload, device), device)
    print(f"{workload} | {of_range * 1e6:.2f} us from the range, {own * 1e6:.2f} us tuned by itself")


def profile(records, device, db):
    for workload in (each.workload for each in records if not each.workload.min_m):
        print(workload)
        operands = operand_sets(workload, device)[0]
        for call in (library_call(workload), kernel_call(workload, device, db)):
            call(*operands)
            with torch.cuda.profiler.profile():
                call(*operands)


if __name__ == "__main__":
    parts = {"stored": stored, "alone": alone, "ranges": ranges, "profile": profile}
    if len(sys.argv) < 4 or not set(sys.argv[3:]) <= parts.keys():
        sys.exit(__doc__)
    device, db = sys.argv[1:3]
    with Database(db) as database:
        found = [
            each for each in database.best_records(target=device, kind="matmul") if comparable(each.workload)
        ]
    with torch.no_grad():
        for name in sys.argv[3:]:
            parts[name](found, device, db)
