"""Records that decide what dispatch runs, whoever would win a real race, and proof of what ran."""

from contextlib import contextmanager

import pytest

import metasched
from metasched import Database, Status
from metasched.baselines import library_version
from metasched.dispatch import selection
from metasched.kinds.matmul.baselines import default_calls
from metasched.records import Measurement, Race, RaceEntry
from metasched.runtime.cpu import CpuExecutable


def tuned_without_a_race(workload, target, db):
    """So that the generated kernel runs, even where the library would win."""
    (candidate,) = metasched.sample(workload, target, 1)
    with Database(db) as database:
        timed = Measurement(Status.OK, 1e-6)
        database.add_trial(
            workload, target, candidate.space.name, candidate.decisions, timed, trace="", strategy="test"
        )


def won_by_the_library(workload, target, db):
    tuned_without_a_race(workload, target, db)
    with Database(db) as database:
        ours = RaceEntry(2.0, None, 0.0, True, database.best(workload, target).id)
        theirs = RaceEntry(1.0, None, 0.0, True, vendor=default_calls(workload, target)[0])
        database.add_race(
            workload, target, Race((ours, theirs), "race", 1, {"vendor": library_version(target)})
        )


@contextmanager
def counted_launches(gpu):
    """A list that gains a name whenever a generated kernel runs that was loaded inside this."""
    names = []

    def counting(method):
        def counted(self, *arguments, **options):
            run = method(self, *arguments, **options)
            return lambda *given: names.append(self.name) or run(*given)

        return counted

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "_kernels", {})  # those that other tests loaded would not be counted
        patch.setattr(CpuExecutable, "native_call", counting(CpuExecutable.native_call))
        if gpu:
            from metasched.runtime.cuda import CudaExecutable

            patch.setattr(CudaExecutable, "launcher", counting(CudaExecutable.launcher))
        yield names
