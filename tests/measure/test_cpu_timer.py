"""The CPU's timer, on a clock that only its calls advance."""

from types import SimpleNamespace

import pytest

from metasched.measure import cpu_timer


def test_a_sample_is_one_calls_time_and_stays_short_when_calls_slow_down(monkeypatch):
    clock = SimpleNamespace(now=0.0, step=2e-5)
    monkeypatch.setattr(cpu_timer, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def call():
        clock.now += clock.step

    timer = cpu_timer.CpuTimer(call, 0.015, lambda: None)
    assert timer.sample() == pytest.approx(2e-5)
    assert 0.015 < clock.now < 0.02
    clock.step = 0.01
    assert timer.sample() == pytest.approx(0.01)
    assert clock.now < 0.25  # all its calls would take 9 s
