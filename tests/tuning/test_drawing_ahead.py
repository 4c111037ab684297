"""On a GPU, one workload's first batch is built while the one before it is measured."""

import math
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
