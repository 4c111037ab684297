"""Times and compares whole models."""

import random
import statistics
import time

import torch


def race(timers, rounds):
    """Median seconds by name. The contenders take turns, because clocks drift with heat."""
    samples = {name: [] for name in timers}
    for _ in range(rounds + 1):
        for name in random.sample(list(timers), len(timers)):
            samples[name].append(timers[name]())
    return {name: statistics.median(found[1:]) for name, found in samples.items()}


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


def list_kernels(timer, count):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timer(replays=1)
    spans = sorted(
        (each.time_range.start, each.time_range.end, each.name)
        for each in profile.events()
        if each.device_type.name == "CUDA"
    )
    spans = spans[len(spans) // 2 :]  # a timer replays once more beforehand
    for start, end, name in spans[:count]:
        print(f"{start - spans[0][0]:8.1f} to {end - spans[0][0]:8.1f} us  {name[:110]}")
