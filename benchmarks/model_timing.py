"""Times and compares whole models."""

import random
import statistics
import time

import torch

WARM_UP_SECONDS = 1.1  # an H200's clock dips for a moment, 0.8 s after it reaches its power limit


def race(timers, rounds):
    """Median seconds by name. The contenders take turns, because clocks drift with heat."""
    samples = {name: [] for name in timers}
    for _ in range(rounds + 1):
        for name in random.sample(list(timers), len(timers)):
            samples[name].append(timers[name]())
    return {name: statistics.median(found[1:]) for name, found in samples.items()}


def alone(timers, seconds):
    """Mean seconds by name when each has the GPU to itself for a while, and so settles at its own clock."""

    def run(name, seconds):
        start, samples = time.monotonic(), []
        while (passed := time.monotonic() - start) < seconds:
            samples += [timers[name]()] * (passed > 0.4 * seconds)
        return samples

    names, samples = list(timers), {name: [] for name in timers}
    run(names[-1], WARM_UP_SECONDS)
    for name in names + names[::-1]:
        samples[name] += run(name, seconds)
    return {name: statistics.mean(found) for name, found in samples.items()}


def wall_timer(run):
    def seconds():
        start = time.perf_counter()
        run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return seconds


def captured(run):
    """A timer of the run as a CUDA graph, and the tensor that each replay writes."""
    if not torch.cuda.is_initialized():
        return wall_timer(run), run()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        output = run()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def seconds(replays=5):
        graph.replay()  # keeps the GPU busy while the others are queued
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / replays

    return seconds, output


def error_of(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def slowest_kernels(timer, count):
    """A line for each, with its total time in one replay."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timer(replays=1)
    kernels = sorted(profile.key_averages(), key=lambda each: -each.device_time_total)
    # A timer replays once more beforehand.
    return "\n".join(
        f"{each.device_time_total / 2:9.1f} us {each.count // 2:4} x {each.key[:110]}"
        for each in kernels[:count]
    )
