"""Notices other programs on the CPUs, whose work would spoil our timings."""

import os
import time
from pathlib import Path

from metasched.target import Target

BUSY_MACHINE = "other programs took"  # in the method of a race that they disturbed
# Linux counts in ticks of 10 ms, so a shorter stretch says nothing.
_LEAST_SECONDS = 0.1
# A thread that loses its core holds up all the others, so a small share of one is enough.
_TOLERATED_CORES = 0.4


def _busy_seconds(cpus: set[int]) -> float:
    """Of all processes on these CPUs, and of other guests of a hypervisor."""
    ticks = 0
    for line in Path("/proc/stat").read_text().splitlines():
        name, *counts = line.split()
        if name.removeprefix("cpu").isdecimal() and int(name[3:]) in cpus:
            user, nice, system, _idle, _waiting, *interrupts_and_steal = map(int, counts[:8])
            ticks += user + nice + system + sum(interrupts_and_steal)
    return ticks / os.sysconf("SC_CLK_TCK")


class CpuWatch:
    """From its creation on."""

    def __init__(self, target: Target) -> None:
        self._threads, self._cpus = target.cores, os.sched_getaffinity(0)
        self._start, self._before = time.monotonic(), self._others_seconds()

    def _others_seconds(self) -> float:
        return _busy_seconds(self._cpus) - time.process_time()

    def taken_cores(self) -> float | None:
        """How many CPUs others kept busy, if that left too few for our threads."""
        if (elapsed := time.monotonic() - self._start) < _LEAST_SECONDS:
            return None
        taken = (self._others_seconds() - self._before) / elapsed
        return taken if taken > len(self._cpus) - self._threads + _TOLERATED_CORES else None
