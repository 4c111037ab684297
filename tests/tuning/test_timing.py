"""How searches time: in context, at several M, against PyTorch, and on a busy machine."""

import io
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from oracle import assert_computes
from stored import H200

import metasched
from metasched import Database, InputError, Matmul, Status, Tuner
from metasched.hardware import host_cpu
from metasched.measure.race import race_points
from metasched.records import Measurement, Role, Timing, at_power_limit, is_representative
from metasched.tuning import job
from metasched.tuning.final import heat_size


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def tuner(request, tmp_path_factory):
    with Tuner(request.getfixturevalue(request.param), tmp_path_factory.mktemp("db") / "tuning.db") as tuner:
        yield tuner


on_the_cpu = pytest.mark.parametrize("tuner", ["cpu"], indirect=True)


def timings(tuner, workload):
    return [Timing.of(each.method) for each in tuner.database.trials(workload)]


@on_the_cpu
def test_a_race_can_be_shortened(tuner, monkeypatch):
    monkeypatch.delenv("METASCHED_RACE_TIME")
    result = tuner.tune(Matmul(7, 9, 11), trials=1, race_time="1ms")
    assert "median of 5 shuffled rounds" in result.race.method


def test_only_a_gpu_rests_in_its_final(tuner):
    result = tuner.tune(Matmul(16, 32, 48), "replay-trace", 1)
    assert ("with pauses" in result.race.method) == (result.best.target.kind == "cuda")
    assert is_representative(result.best)


def test_a_race_at_the_power_limit_is_run_again(tuner, monkeypatch):
    workload = Matmul(16, 32, 48)
    race = tuner.tune(workload, "replay-trace", 1).race
    tuner.database.add_race(workload, tuner.target, hot := replace(race, method="race; in context"))
    if tuner.target.kind == "cpu":
        assert tuner.tune(workload, "replay-trace", 1).race == hot
        monkeypatch.setattr(job, "at_power_limit", lambda _, method: at_power_limit(H200, method))
    again = tuner.tune(workload, "replay-trace", 1)
    assert again.new_trials == 0
    assert "shuffled rounds" in again.race.method


def test_an_older_method_is_raced_again(tuner):
    workload = Matmul(24, 32, 48)
    old = tuner.tune(workload, "replay-trace", 1, timing="back-to-back")
    assert (old.race.timing, timings(tuner, workload)) == (Timing.BACK_TO_BACK, [Timing.BACK_TO_BACK])
    again = tuner.tune(workload, "replay-trace", 1)
    assert (again.new_trials, again.race.timing) == (0, Timing.IN_CONTEXT)
    assert all(each.back_to_back_seconds > 0 for each in again.race.entries)
    assert tuner.tune(workload, "replay-trace", 1).race == again.race

    more = tuner.tune(workload, "replay-trace", 2)
    assert timings(tuner, workload) == [Timing.BACK_TO_BACK, Timing.IN_CONTEXT]
    assert sum(each.role is Role.GENERATED for each in more.race.entries) == 2
    with pytest.raises(InputError, match="unknown timing 'warm'; use in-context or back-to-back"):
        tuner.tune(workload, timing="warm")


def test_times_of_unlike_methods_are_never_compared(cpu, db):
    workload, released = Matmul(8, 8, 8), "screen: least of 3; back-to-back calls on warm caches, 2 threads"
    with Database(db) as database:
        for number, (seconds, method) in enumerate(
            [(1, released), (3, "calls in context"), (2, "in context")]
        ):
            timed = Measurement(Status.OK, seconds, method=method)
            database.add_trial(workload, cpu, "s", {"n": number}, timed, trace="", strategy="")
        assert database.best(workload, cpu).seconds == 2
        assert [each.seconds for each in database.fastest_trials(workload, cpu, 3)] == [2, 3, 1]
        assert [
            each.seconds for each in database.fastest_trials(workload, cpu, 3, timing="back-to-back")
        ] == [1]
        database.prune(2)
        assert [each.seconds for each in database.trials()] == [3, 2]


def test_a_range_is_raced_at_several_m_and_one_row_has_its_own_kernel(tuner, tmp_path):
    workload = Matmul(6, 32, 64, layout="nt", min_m=1)
    result = tuner.tune(workload, "replay-trace", 1)
    assert all(list(each.seconds_by_m) == [1, 2, 3, 4] for each in result.race.entries)
    assert list(result.speedups_by_m) == [1, 2, 3, 4, 6]
    assert not tuner.database.best(workload.at(1), tuner.target).provisional
    assert_computes(metasched.load(workload, tuner.target, tuner.database))

    tuner.database.export_records(tmp_path / "records.jsonl", workload)
    with Database(tmp_path / "other.db") as other:
        other.import_records(tmp_path / "records.jsonl")
        times = [
            (e.seconds_by_m, e.back_to_back_seconds)
            for e in other.latest_race(workload, tuner.target).entries
        ]
    assert times == [(each.seconds_by_m, each.back_to_back_seconds) for each in result.race.entries]
    edited = (tmp_path / "records.jsonl").read_bytes().replace(b'"seconds_by_m":{"1"', b'"seconds_by_m":{"5"')
    with Database(tmp_path / "third.db") as third:
        assert third.import_records(io.BytesIO(edited)).damaged == 1


def test_where_a_range_is_raced():
    assert race_points(Matmul(64, 8, 8)) == []
    assert race_points(Matmul(64, 8, 8, min_m=17)) == [17, 24, 32, 48]
    assert race_points(Matmul(4096, 8, 8, min_m=1)) == [1, *(2**power for power in range(1, 12))]


@on_the_cpu
def test_pytorch_as_the_baseline(tuner):
    workload = Matmul(24, 32, 40, layout="nt", epilogue="bias+gelu+add")
    result = tuner.tune(workload, "replay-trace", 1, baseline="pytorch")
    assert (result.baseline.name, result.race.timing) == ("PyTorch", Timing.AMONG_PYTORCH)
    assert result.race.versions["vendor"].startswith("PyTorch 2.")
    assert result.race.fastest(Role.DEFAULT).verified
    assert tuner.tune(workload, "replay-trace", 1).race == result.race
    assert tuner.tune(workload, "replay-trace", 1, baseline="numpy").baseline.name == "NumPy"


@on_the_cpu
def test_a_busy_machine_is_named(tuner, caplog):
    spin = [sys.executable, "-c", "import time; end = time.time() + 60\nwhile time.time() < end: pass"]
    workload = Matmul(24, 32, 56)
    tuner.tune(workload, "replay-trace", 1)
    others = [subprocess.Popen(spin) for _ in os.sched_getaffinity(0)]
    try:
        caplog.clear()
        result = tuner.tune(workload, "replay-trace", 1, race_again=True)
    finally:
        for process in others:
            process.kill()
            process.wait()
    assert "other programs took" in result.race.method
    assert "too busy to time it well" in caplog.text


def test_fewer_slow_kernels_enter_a_heat(monkeypatch):
    monkeypatch.delenv("METASCHED_RACE_TIME", raising=False)
    assert [heat_size(H200, seconds) for seconds in (0, 1e-5, 4e-4, 1e-3, 1.0)] == [32, 32, 32, 13, 6]
    assert heat_size(H200, 4e-4, most=0.25) == 16
    assert heat_size(host_cpu(), 1.0) == 10
