"""What the two model examples share: swapping in tuned layers, checking outputs, and fair timing."""

import argparse
import copy
import random
import statistics
import time

import torch

from metasched.torch import tune_linear_layers

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)


def tuned_copy(model, inputs):
    parser = argparse.ArgumentParser()
    parser.add_argument("--trials", type=int, default=64 if ON_GPU else 1, help="for each linear layer")
    tuned = copy.deepcopy(model)
    outcome = tune_linear_layers(tuned, inputs, trials=parser.parse_args().trials)
    for workload, result in outcome.results.items():
        print(f"{workload} on {result.target}: {result.speedup:.2f}x {result.baseline.name}")
    with torch.no_grad():
        plain, ours = model(*inputs).float(), tuned(*inputs).float()
    # Both round to the dtype after every layer, but their sums run in different orders.
    error = float((ours - plain).norm() / plain.norm())
    assert error < (0.02 if ON_GPU else 1e-5), error
    print(f"the outputs differ from plain PyTorch's by {error:.1e} of their norm")
    return tuned


def _timer(model, inputs):
    if not ON_GPU:

        def seconds():
            start = time.perf_counter()
            model(*inputs)
            return time.perf_counter() - start

        return seconds

    eager, graph = model(*inputs), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(*inputs)
    graph.replay()
    torch.testing.assert_close(output, eager)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def graph_seconds(replays=10):
        graph.replay()  # keeps the GPU busy while the others are queued
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / replays

    return graph_seconds


@torch.no_grad()
def race(models, inputs, rounds=15):
    """Median seconds by name. The models take turns, because clocks drift with heat."""
    timers = {name: _timer(model, inputs) for name, model in models.items()}
    samples = {name: [] for name in timers}
    for _ in range(rounds):
        for name in random.sample(list(timers), len(timers)):
            samples[name].append(timers[name]())
    medians = {name: statistics.median(found) for name, found in samples.items()}
    print(*(f"{name}: {seconds * 1e6:.1f} us" for name, seconds in medians.items()), sep="\n")
    return medians
