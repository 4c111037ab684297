"""The CPU's timer, on a clock that only its calls advance."""

from types import SimpleNamespace

import pytest

from metasched import Matmul
from metasched.baselines.numpy_matmul import NumpyMatmul
from metasched.kinds.matmul.cpu_harness import CpuHarness
from metasched.measure import cpu_timer
from metasched.records import Timing


def test_a_sample_is_one_calls_time_and_stays_short_when_calls_slow_down(monkeypatch):
    clock = SimpleNamespace(now=0.0, step=2e-5)
    monkeypatch.setattr(cpu_timer, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def call():
        clock.now += clock.step

    timer = cpu_timer.CpuTimer([call], 0.015, lambda: None)
    assert timer.sample() == pytest.approx(2e-5)
    assert 0.015 < clock.now < 0.02
    clock.step = 0.01
    assert timer.sample() == pytest.approx(0.01)
    assert clock.now < 0.25  # all its calls would take 9 s


def test_in_context_each_call_follows_the_spacer_whose_time_is_left_out(monkeypatch):
    clock, order = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(cpu_timer, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(name, seconds):
        def call():
            clock.now += seconds
            order.append(name)

        return call

    timer = cpu_timer.CpuTimer([taking("1", 2e-5), taking("2", 2e-5)], 0.015, lambda: None, taking("-", 1e-3))
    assert timer.sample() == pytest.approx(2e-5)
    assert "".join(order).startswith("-1-2-1-2") and clock.now < 0.025


@pytest.mark.parametrize(("timing", "offset"), [(Timing.IN_CONTEXT, 16), (Timing.AMONG_PYTORCH, 0)])
def test_timed_operands_lie_where_the_program_has_them(timing, offset, cpu):
    workload, seen = Matmul(8, 8, 8, accumulate=True), []
    library = NumpyMatmul(workload)

    def bind(addresses, stream):
        seen.extend(addresses[name] % 64 for name in "abc")
        return library.bind(addresses)

    CpuHarness(workload, cpu).timer(SimpleNamespace(bind=bind), 1e-4, timing)
    assert set(seen) == {offset}
