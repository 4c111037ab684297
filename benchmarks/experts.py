"""Tunes the rows of suite_experts.csv, and races each against other libraries' kernels for it.

python benchmarks/experts.py [layers] [products] [range] [--group qwen3-30b ...] [--tokens 1 16]

layers    `Experts` against the faster of transformers and Liger, or against Humming's two products alone
products  `GroupedMatmul` on the two products of each bfloat16 row, against PyTorch's grouped_mm
range     the time to tune Qwen3-30B-A3B's layer for 1 to 4,096 tokens, from an empty database

Calls are timed in context, on routings that take turns, and every result is checked.
"""

import argparse
import csv
import random
import statistics
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from experts_peers import Layer, Product, compile_peers, working
from tune_suites import tune_together

import metasched
from metasched import Experts, GroupedMatmul
from metasched.hardware import resolve_target
from metasched.torch.timing import device_timer
from metasched.tuning.roofline import Roofline

# The geometric mean and the worst ratio to reach.
TARGETS = {"bfloat16": (1.25, 1.03), "quantised": (1.05, None), "products": (1.25, 1.0)}
FLOOR_TARGETS = {("qwen3-30b", 1): 0.6, ("qwen3-30b", 16): 0.85, ("qwen3-30b", 256): 0.85}
READ_SHARE = 4.6 / 4.8  # of the memory's nominal rate: the most that a kernel was seen to read on an H200
QWEN3 = Experts(range(1, 4097), 2048, 768, 128, 8, "bf16")


def suite(options):
    with Path(__file__).with_name("suite_experts.csv").open() as file:
        for row in csv.DictReader(file):
            group, sizes = row.pop("group"), [int(row.pop(name)) for name in Experts.sizes]
            if group in (options.group or [group]) and sizes[0] in (options.tokens or sizes[:1]):
                given = {name: value for name, value in row.items() if value}
                yield group, Experts(*sizes, **given, routing=f"skew:{options.skew}")


def medians(timers, seconds=0.5):
    """The timers take turns, because clocks drift with heat."""
    samples, end = [[] for _ in timers], time.monotonic() + seconds
    while len(samples[0]) < 5 or (len(samples[0]) < 21 and time.monotonic() < end):
        for place in random.sample(range(len(timers)), len(timers)):
            samples[place].append(timers[place]())
    return [statistics.median(each) for each in samples]


def race(calls, turns):
    """Seconds a call, less those of the small kernel that comes before each."""
    other = torch.zeros(4096, device="cuda")

    def timer(call, count):
        def work():
            for index in range(count):
                other.add_(1)
                call(index)

        return device_timer(work, other.device)

    *times, spacer = medians([*(timer(call, turns) for call in calls), timer(int, 128)])
    return [each / turns - spacer / 128 for each in times]


def kernel_seconds(call, turns):
    """For a peer that waits for the host: its kernels' times, without the gaps between them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for index in range(turns):
            call(index)
        torch.cuda.synchronize()
    return sum(event.device_time_total for event in profile.key_averages()) / turns / 1e6


def tuned(workload, db):
    kernel = metasched.load(workload, "cuda", db, vendor=False)
    return kernel.record.space, kernel


def products_of(layer, options):
    """The two of a bfloat16 layer, if they are asked for."""
    wanted = layer.products if "products" in options.parts and not layer.weights else ()
    return [
        GroupedMatmul(layer.slots, n, k, layer.experts, "bf16", routing=layer.routing) for _, n, k in wanted
    ]


def prepare(options):
    start, chosen = time.monotonic(), [workload for _, workload in suite(options)]
    layers = chosen if "layers" in options.parts else []
    if layers:
        compile_peers(layers)
        print(f"the peers compiled in {time.monotonic() - start:.0f} s", flush=True)
    tune_together([*layers, *(each for layer in chosen for each in products_of(layer, options))], options)


def race_layer(layer, kernel):
    """Our seconds, and each peer's best."""
    peers, turns, best = list(working(layer.peers())), len(layer.ids), {}
    in_graphs = [(name, call) for name, call in peers if name != "Liger"]
    ours, *times = race([layer.ours(kernel), *(call for _, call in in_graphs)], turns)
    for (name, _), seconds in zip(in_graphs, times, strict=True):
        best[name] = min(seconds, best.get(name, seconds))
    best |= {name: kernel_seconds(call, turns) for name, call in peers if name == "Liger"}
    return ours, best


def memory_floor(layer, roofline):
    """For the experts that these routings really reach."""
    workload, busy = layer.workload, statistics.mean(int(each.count_nonzero()) for each in layer.counts)
    weights = sum(workload.operands[each.operand].data_bytes for each in workload.products)
    moved = weights * busy / workload.experts + 2 * layer.x.nbytes
    return moved / (roofline.bytes_per_second * READ_SHARE)


def rows(options):
    start, ratios = time.monotonic(), defaultdict(list)

    def report(kind, workload, space, ours, peers, *notes):
        ratios[kind] += [min(peers.values()) / ours] if peers else []
        times = (f"{name} {each * 1e6:.1f} us" for name, each in {space: ours, **peers}.items())
        print(
            workload,
            f"{ratios[kind][-1]:.3f}x" if peers else "no peer ran",
            *times,
            *notes,
            sep=" | ",
            flush=True,
        )

    roofline = Roofline.of(resolve_target("cuda"))
    for group, workload in suite(options):
        layer = Layer(workload)
        if "layers" in options.parts:
            space, kernel = tuned(workload, options.db)
            (ours, peers), target = race_layer(layer, kernel), FLOOR_TARGETS.get((group, workload.tokens))
            floor = roofline and f"{memory_floor(layer, roofline) / ours:.0%} of the memory floor"
            kind = "quantised" if workload.weights else "bfloat16"
            report(kind, workload, space, ours, peers, f"{floor} ({target:.0%})" if target else floor)
        for place, grouped in enumerate(products_of(workload, options)):
            (space, kernel), product = tuned(grouped, options.db), Product(layer, place)
            ours, theirs = race([product.ours(kernel), product.pytorch], len(layer.ids))
            report("products", grouped, space, ours, {"grouped_mm": theirs})
        torch.cuda.empty_cache()
    print(f"\nrows | geometric mean (target) | worst (target); {time.monotonic() - start:.0f} s in all")
    for kind, found in ratios.items():
        mean, worst = TARGETS[kind]
        figures = found and f"{statistics.geometric_mean(found):.3f} ({mean}) | {min(found):.3f} ({worst})"
        print(f"{len(found)} {kind}", figures or "no peer ran", sep=" | ", flush=True)


def whole_range(options):
    start, workload = time.monotonic(), replace(QWEN3, routing=f"skew:{options.skew}")
    with tempfile.TemporaryDirectory() as folder, metasched.Tuner("cuda", f"{folder}/range.db") as tuner:
        outcome = tuner.tune_many(metasched.buckets(workload))
        assert not outcome.failures, outcome.failures
        print(f"{workload}: tuned with the defaults in {time.monotonic() - start:.0f} s (180)", flush=True)
        kernel = metasched.load(workload, "cuda", tuner.database)
    for tokens in (1, 5, 16, 100, 256, 1000, 4096):
        layer = Layer(workload.at(tokens))
        ours, theirs = race([layer.ours(kernel), layer.transformers("grouped_mm")], len(layer.ids))
        print(f"  {tokens} tokens | {ours * 1e6:.1f} us | transformers {theirs * 1e6:.1f} us", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["layers", "products"])
    parser.add_argument("--group", action="append", help="all of the suite's, unless some are named")
    parser.add_argument("--tokens", type=int, nargs="+", help="only the rows with these")
    parser.add_argument("--skew", type=float, default=0, help="the r-th busiest expert's share is r ** -skew")
    parser.add_argument("--trials", type=int, default=48, help="for each row, stored ones included")
    parser.add_argument("--processes", type=int, default=4, help="searches that run side by side")
    parser.add_argument("--db", default="experts.db")
    given = parser.parse_args(namespace=argparse.Namespace(target="cuda"))
    if unknown := set(given.parts) - {"layers", "products", "range"}:
        parser.error(f"there is no part {min(unknown)}")
    print(torch.cuda.get_device_name(), flush=True)
    torch.set_grad_enabled(False)
    if {"layers", "products"} & set(given.parts):
        prepare(given)
        rows(given)
    if "range" in given.parts:
        whole_range(given)
