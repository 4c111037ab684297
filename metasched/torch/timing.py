"""Races two ways of doing the same work, in this process and with their cost in Python."""

import functools
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

Timer = Callable[[], float]  # does the work once, and returns its seconds

_LEAST_ROUNDS, _MOST_ROUNDS = 5, 200


@dataclass(frozen=True)
class Comparison:
    before: float  # median seconds
    speedup: float  # the median over the rounds, so that a slow spell of the machine cancels out

    @property
    def saved(self) -> float:
        return self.before - self.before / self.speedup


def compare(before: Timer, after: Timer, seconds: float) -> Comparison:
    """The two take turns for about `seconds`, and take turns at going first."""
    before(), after()
    pairs: list[tuple[float, float]] = []
    end = perf_counter() + seconds
    while len(pairs) < _LEAST_ROUNDS or (perf_counter() < end and len(pairs) < _MOST_ROUNDS):
        if len(pairs) % 2:
            second = after()
            pairs.append((before(), second))
        else:
            pairs.append((before(), after()))
    return Comparison(
        statistics.median(old for old, _ in pairs), statistics.median(old / new for old, new in pairs)
    )


def wall_seconds(work: Callable[[], Any], devices: Iterable[Any]) -> float:
    gpus = [each for each in devices if each.type == "cuda"]
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    start = perf_counter()
    work()
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    return perf_counter() - start


@functools.cache
def _side_stream(device: Any) -> Any:
    """One for all captures, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def device_timer(work: Callable[[], Any], device: Any) -> Timer:
    """On a GPU this replays a CUDA graph, and so leaves out the host's time."""
    if device.type != "cuda":
        return lambda: wall_seconds(work, ())
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        work()
        stream.synchronize()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def seconds() -> float:
        with torch.cuda.device(device):
            graph.replay()  # keeps the GPU busy while the timed one is queued
            start.record()
            graph.replay()
            end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    return seconds
