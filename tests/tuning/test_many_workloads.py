"""One budget for many workloads."""

import math
from types import SimpleNamespace

import pytest
from planted import Planted
from processes import run, run_json

import metasched
from metasched import Database, Matmul, TuningError
from metasched.records import Measurement, Status
from metasched.tuning import scheduler


class ScriptedJob:
    """Stores trials whose times follow a script. On the test's clock, 8 trials take a second."""

    def __init__(self, database, target, workload, milliseconds_at, clock):
        self.task = SimpleNamespace(
            longest_race=math.inf, database=database, workload=workload, target=target
        )
        self.task.fastest_trials = lambda count: database.fastest_trials(workload, target, count)
        self.milliseconds_at, self.clock = milliseconds_at, clock
        self.trials, self.search, self.stopped_by = 0, None, "trials"

    def advance(self, trials, deadline):
        while self.trials < trials and (self.clock.now < deadline() or not self.trials):
            self.trials += 8
            self.clock.now += 1
            outcome, task = Measurement(Status.OK, self.milliseconds_at(self.trials) / 1000), self.task
            self.search = SimpleNamespace(baseline=None, best=outcome.seconds, new_trials=self.trials)
            task.database.add_trial(
                task.workload, task.target, "s", {"n": self.trials}, outcome, trace="", strategy=""
            )

    def finish(self):
        self.clock.note_race()
        self.clock.now += 0.5 + self.milliseconds_at(self.trials) / 10
        return self.trials


def shared_out(cpu, monkeypatch, scripts, deadline, at_race=lambda _: None):
    """Each job's outcome, and the time when the last ended. `at_race` is told every job's trials."""
    clock = SimpleNamespace(now=0.0, note_race=lambda: at_race([job.trials for job in jobs]))
    monkeypatch.setattr(scheduler, "monotonic", lambda: clock.now)
    with Database(":memory:") as database:
        jobs = {
            ScriptedJob(database, cpu, Matmul(8, 8, 8 + index), milliseconds_at, clock): count
            for index, (count, milliseconds_at) in enumerate(scripts)
        }
        outcomes = scheduler.share_budget(jobs, 10**6, deadline)
    return [outcomes.get(job) for job in jobs], clock.now


def test_trials_go_where_the_total_can_fall_most(cpu, monkeypatch):
    flat, slow, improving = (lambda _: 1.0), (lambda _: 6.0), (lambda trials: 1.2 * math.exp(-trials / 200))
    at_races = []
    shared_out(cpu, monkeypatch, [(1, flat), (6, flat), (1, slow), (1, improving)], 60, at_races.append)
    light, frequent, heavy, promising = at_races[0]  # later, the last to race get what the others left
    assert 0 < light < promising
    assert light < min(frequent, heavy)
    assert abs(frequent - heavy) <= 8


@pytest.mark.parametrize("milliseconds", [[1] * 12, [1, 1, 1, 90], [90]])
def test_the_races_fit_the_time_and_what_they_leave_is_used(cpu, monkeypatch, milliseconds):
    trials, end = shared_out(cpu, monkeypatch, [(1, lambda _, each=each: each) for each in milliseconds], 60)
    assert all(trials)
    assert 56 - max(milliseconds) / 20 < end <= 60


def test_with_too_little_time_the_heaviest_come_first(cpu, monkeypatch):
    trials, _ = shared_out(cpu, monkeypatch, [(count, lambda _: 10.0) for count in (1, 50, 2, 90)], 4)
    assert trials == [None, 8, None, 8]


def test_a_workload_that_cannot_be_set_up_leaves_the_time_to_the_others(cpu, monkeypatch):
    def out_of_memory(_):
        raise TuningError("cannot set up")

    (failure, trials), _ = shared_out(cpu, monkeypatch, [(9, out_of_memory), (1, lambda _: 1.0)], 20)
    assert (str(failure), trials >= 8 * 15) == ("cannot set up", True)


def test_workloads_that_the_time_does_not_reach_cost_no_query(cpu, db, monkeypatch):
    workloads, asked, count_trials = [Matmul(8, 8, k) for k in range(1, 1201)], set(), Database.count_trials
    monkeypatch.setattr(Database, "count_trials", lambda *given: asked.add(given[1]) or count_trials(*given))
    with metasched.Tuner(cpu, db) as tuner:
        with pytest.raises(metasched.InputError, match="GiB"):
            tuner.tune_many([*workloads, Matmul(2**18, 2**18, 1)], time=0.01)
        outcome = tuner.tune_many(workloads, time=0.01, spaces=[Planted(["none"])])
    assert list(outcome.results) == workloads[-1:] and asked <= set(workloads[-2:])


def test_a_file_is_merged_tuned_and_summed(target, db, tmp_path):
    (file := tmp_path / "layers.csv").write_text("m,n,k,count\n32,32,32,3\n16,48,8,\n32,32,32,2\n")
    arguments = ("tune", "--from", file, "--target", target.kind, "--strategy", "evolutionary", "--db", db)
    results = run_json(*arguments, "--trials", 4, "--trials-per-iter", 2, "--time", "5m")
    assert [(each["workload"]["m"], each["count"], each["trials"]) for each in results] == [
        (32, 5, 4),
        (16, 1, 4),
    ]
    assert {each["best"]["strategy"] for each in results} == {"evolutionary"}

    ours, vendor = (
        sum(each["count"] * each[side]["seconds"] for each in results) for side in ("best", "baseline")
    )
    assert f" {vendor / ours:.2f}x; geometric mean" in run(*arguments, "--trials", 4).stdout


def test_one_failing_workload_does_not_cost_the_others(cpu, db):
    class FailsWhenWide(Planted):
        def lower(self, workload, target, decisions, name):
            return super().lower(workload, target, {"fault": int(workload.n > 8)}, name)

    wide, narrow = Matmul(8, 9, 8), Matmul(8, 8, 8)
    with metasched.Tuner(cpu, db) as tuner:
        outcome = tuner.tune_many([wide, narrow, narrow], spaces=[FailsWhenWide(["none"])])
    assert (outcome.counts, list(outcome.results)) == ({wide: 1, narrow: 2}, [narrow])
    assert "wrong element" in outcome.failures[wide]
    assert [each["best"] is None for each in outcome.to_json()] == [True, False]
