"""On a GPU, kernels are sampled and built while others are measured."""

import math
import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

import metasched
from metasched import Database, Matmul, Status
from metasched.measure.runner_pool import SoleRunner
from metasched.records import Measurement
from metasched.target import generic_gpu
from metasched.tuning.job import Job
from metasched.tuning.options import SearchOptions
from metasched.tuning.scheduler import share_budget
from metasched.tuning.task import TuningTask

GPU = generic_gpu("sm_80")
WORKLOADS = [Matmul(size, 64, 64, dtype="f16") for size in (64, 96, 128)]


@pytest.mark.parametrize("deadline", [math.inf, 1e12])
def test_it_changes_when_kernels_are_built_and_not_which(deadline, tmp_path, monkeypatch):
    built, seen, jobs = [], {}, []

    def submit(workload, target, space, decisions):
        built.append(workload)
        (future := Future()).set_result(decisions)
        return future

    def screen(workload, kernel):
        for job in (each for each in jobs if each._ahead):
            job._ahead.result()
        seen.setdefault(workload, set(built))
        return Measurement(Status.OK, 1e-5)

    builders = SimpleNamespace(size=2, warm_up=lambda count: None, submit=submit)
    runner = SimpleNamespace(warm_up=tuple, prepare=id, screen=screen)
    monkeypatch.setattr(TuningTask, "library", lambda task: None)
    monkeypatch.setattr(Job, "finish", lambda job: job.trials)
    options = SearchOptions.checked(trials=5, trials_per_iter=3)
    with Database(tmp_path / "tuning.db") as database:
        for workload in WORKLOADS:
            jobs.append(
                Job(TuningTask(workload, GPU, database, builders, SoleRunner(runner), {}), options, id)
            )
        assert share_budget({}, 5, deadline, ((job, 1) for job in jobs)) == dict.fromkeys(jobs, 5)
        assert seen == {each: set(WORKLOADS[: place + 2]) for place, each in enumerate(WORKLOADS)}
        assert len(built) == 15
        for workload in WORKLOADS:
            expected = [dict(each.decisions) for each in metasched.sample(workload, GPU, 5)]
            assert [each.decisions for each in database.trials(workload)] == expected


def job_with(database, builders, report=id, **options):
    runner = SimpleNamespace(warm_up=tuple, prepare=id, screen=lambda *_: Measurement(Status.OK, 1e-5))
    task = TuningTask(WORKLOADS[0], GPU, database, builders, SoleRunner(runner), {})
    return Job(task, SearchOptions.checked(**options), report)


class HeldBuilders:
    """The first kernel is not built until `release_at` have been asked for."""

    size, warm_up = 2, id

    def __init__(self, release_at):
        self.release_at, self.futures, self.asked = release_at, [], []

    def submit(self, workload, target, space, decisions):
        self.asked.append((space, dict(decisions)))
        self.futures.append(future := Future())
        if len(self.futures) > 1:
            future.set_result(decisions)
        if len(self.futures) == self.release_at:
            self.futures[0].set_result(decisions)
        return future


@pytest.mark.parametrize("strategy", ["replay-trace", "evolutionary"])
def test_against_the_clock_a_slow_build_holds_up_no_other(strategy, tmp_path, monkeypatch):
    monkeypatch.setattr(TuningTask, "library", lambda task: None)
    with Database(tmp_path / "tuning.db") as database:
        job = job_with(database, builders := HeldBuilders(9), strategy=strategy, trials_per_iter=4)
        end = time.monotonic() + 60
        job.advance(14, lambda: end)
        stored = [(each.space, each.decisions) for each in database.trials()]
    assert (job.stopped_by, len(builders.asked), len(stored)) == ("trials", 14, 14)
    assert stored.index(builders.asked[0]) >= 6


def test_a_build_is_not_waited_for_past_the_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(TuningTask, "library", lambda task: None)
    with Database(tmp_path / "tuning.db") as database:
        job, end = job_with(database, builders := HeldBuilders(None)), time.monotonic() + 1000
        job.advance(1000, lambda: end - 2000 * (job.trials >= 3))
        assert (job.stopped_by, job.trials) == ("time", 3)
        builders.futures, soon = [], time.monotonic() + 0.5
        job.advance(4, lambda: soon)
        assert (job.stopped_by, job.trials) == ("time", 3)
    assert all(each.cancelled() for each in builders.futures)
