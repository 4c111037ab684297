"""Races two ways of doing the same work, in this process and with their cost in Python."""

import functools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher

Timer = Callable[[], float]  # does the work once, and returns its seconds

_LEAST_ROUNDS, _MOST_ROUNDS = 5, 200
_ROUNDS_IN_DOUBT = 15  # a race whose winner is not clear goes on at least this far


@dataclass(frozen=True)
class Comparison:
    before: float  # median seconds
    speedup: float  # the median over the rounds, so that a slow spell of the machine cancels out
    # The true median is no less than this, and no more than that, each with a confidence of about 95%.
    at_least: float
    at_most: float

    @classmethod
    def of(cls, pairs: Sequence[tuple[float, float]]) -> "Comparison":
        ratios = sorted(old / new for old, new in pairs)
        # The count of rounds below the median is binomial, with a deviation of half the root of their number.
        outside = max(0, int((len(ratios) - 1.645 * math.sqrt(len(ratios)) - 1) / 2))
        before = statistics.median(old for old, _ in pairs)
        return cls(before, statistics.median(ratios), ratios[outside], ratios[-1 - outside])

    @property
    def saved(self) -> float:
        """Seconds. A gain that may be noise counts as none."""
        seconds = self.before - self.before / self.speedup
        return seconds if self.at_least > 1 else min(seconds, 0.0)


def compare(before: Timer, after: Timer, seconds: float, patience: float = math.inf) -> Comparison:
    """The two take turns for about `seconds`, and in doubt for up to `patience`. Each goes first in turn."""
    before(), after()
    pairs: list[tuple[float, float]] = []
    end, latest = perf_counter() + seconds, perf_counter() + patience
    while True:
        if len(pairs) % 2:
            second = after()
            pairs.append((before(), second))
        else:
            pairs.append((before(), after()))
        if len(pairs) >= _LEAST_ROUNDS and (perf_counter() >= end or len(pairs) >= _MOST_ROUNDS):
            outcome = Comparison.of(pairs)
            in_doubt = outcome.at_least <= 1 <= outcome.at_most
            if not in_doubt or len(pairs) >= _ROUNDS_IN_DOUBT or perf_counter() >= latest:
                return outcome


def wall_seconds(work: Callable[[], Any], devices: Iterable[Any]) -> float:
    gpus = [each for each in devices if each.type == "cuda"]
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    # While a graph compiles, each of PyTorch's operators would take a detour through Python.
    with no_python_dispatcher():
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
