"""How a race turns samples into times, on simulated clocks."""

import statistics
from itertools import chain, repeat
from types import SimpleNamespace

import pytest

from metasched.measure import gpu_timer, rounds
from metasched.measure.gpu_timer import GpuTimer
from metasched.measure.rounds import steady_medians, take_turns
from metasched.records import Timing


def test_a_change_of_speed_within_a_round_does_not_change_the_gain():
    """The clock falls by a fifth in the middle round, between the two contenders' turns."""
    ours, theirs = [100] * 3 + [120] * 2, [105] * 2 + [126] * 3
    assert statistics.median(theirs) / statistics.median(ours) == 1.26
    own, other = steady_medians([ours, theirs])
    assert other / own == pytest.approx(1.05)
    assert 100 <= own <= 120


def test_a_disturbed_sample_moves_nobodys_time():
    assert steady_medians([[2, 2, 9, 2, 2], [3] * 5, [4, 40, 4, 4, 4]]) == [2, 3, 4]


def test_a_lone_contender_gets_its_median():
    assert steady_medians([[5, 1, 2, 8, 3]]) == pytest.approx([3])


def test_each_kind_of_sample_is_kept_apart():
    slowed = chain([9.0], repeat(3.0))
    samplers = {
        "ours": {None: lambda: 1.0, 4: lambda: 0.5, "cold": lambda: None},
        "padded": {None: slowed.__next__, "cold": lambda: None},
    }
    assert take_turns(samplers, 0) == ({"ours": {None: 1, 4: 0.5}, "padded": {None: 3}}, 5)


@pytest.mark.parametrize(("rest", "count"), [(0, 20), (1, 10), (3, 5)])
def test_pauses_follow_each_turn_and_count_towards_the_time(rest, count, monkeypatch):
    spans = []
    monkeypatch.setattr(rounds, "time", SimpleNamespace(monotonic=lambda: sum(spans), sleep=spans.append))
    samplers = {
        seconds: {None: lambda seconds=seconds: spans.append(seconds) or seconds} for seconds in (1, 4)
    }
    assert take_turns(samplers, 100, rest) == ({1: {None: 1}, 4: {None: 4}}, count)
    assert spans[1::2] == [rest * each for each in spans[::2]]


class Clock:
    """A GPU on which every launch takes `seconds`, and the spacer a microsecond."""

    stream = 0

    def __init__(self, seconds):
        self.seconds, self.launched = {"kernel": seconds, "spacer": 1e-6, "flush": 5e-5}, []

    def kernel(self):
        self.launched.append("kernel")

    def spacer(self):
        self.launched.append("spacer")

    def flush(self):
        self.launched.append("flush")

    def spacer_seconds(self):
        return self.seconds["spacer"]

    def elapsed(self, before, timed):
        before()
        start = len(self.launched)
        timed()
        return sum(map(self.seconds.get, self.launched[start:]))


@pytest.mark.parametrize(
    ("seconds", "sets", "launches"),
    [(3e-6, 1, 32), (3e-6, 80, 80), (1.1e-4, 4, 12), (2e-3, 1, 2), (1.0, 1, 1)],
)
def test_a_sample_is_a_short_graph_after_a_flush(seconds, sets, launches, monkeypatch):
    def graph(stream, calls):
        return SimpleNamespace(replay=lambda: [each() for each in calls])

    monkeypatch.setattr(gpu_timer, "_Graph", graph)
    clock = Clock(seconds)
    timer = GpuTimer(clock, [clock.kernel] * sets, GpuTimer.race_seconds, Timing.IN_CONTEXT)
    clock.launched.clear()
    assert timer.sample() == pytest.approx(seconds)
    assert clock.launched == ["flush", *["spacer", "kernel"] * launches * 2]
