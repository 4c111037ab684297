"""A later run's trouble costs no stored kernel, and the machine's faults cost no trial."""

import os
import signal
from dataclasses import replace

import pytest
from oracle import assert_computes
from planted import FAULTS, Copies, Planted

import metasched
from metasched import Database, MachineError, Matmul, Status
from metasched.baselines import library_version
from metasched.records import Measurement, Race, RaceEntry, Role, VendorCall
from metasched.runtime.artifact import Artifact
from metasched.workers.worker import Worker, WorkerTimeout

SMALL, OTHER = Matmul(12, 10, 14), Matmul(12, 10, 15)
SOUND = {"spaces": [Copies(8)], "strategy": "replay-trace"}


@pytest.fixture(scope="module")
def linker(tmp_path_factory):
    """The path of a `cc` that comes before the real one, once a test has written it."""
    folder = tmp_path_factory.mktemp("bin")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        yield folder / "cc"


@pytest.fixture(scope="module")
def warm_tuner(cpu, linker):
    with metasched.Tuner(cpu, ":memory:") as tuner:
        yield tuner


@pytest.fixture
def tuner(warm_tuner, linker, db):
    with Database(db) as warm_tuner.database:
        yield warm_tuner
    linker.unlink(missing_ok=True)


def store(tuner, copy, outcome, fault="none", **options):
    decisions = {"fault": FAULTS.index(fault), "copy": copy}
    return tuner.database.add_trial(
        SMALL, tuner.target, "planted", decisions, outcome, trace="[]", strategy="test", **options
    )


def disturb(monkeypatch, method, trouble, times=1000, kind=Artifact):
    """Before the first `times` such requests, `trouble` is raised; a signal is sent to the worker."""
    follow_up, remaining = Worker.follow_up, iter(range(times, 0, -1))

    def disturbed(worker, name, *arguments, timeout):
        if name == method and (name == "build" or isinstance(arguments[-1], kind)) and next(remaining, 0):
            if isinstance(trouble, Exception):
                raise trouble
            worker._process.send_signal(trouble)
            worker._process.wait()
        return follow_up(worker, name, *arguments, timeout=timeout)

    monkeypatch.setattr(Worker, "follow_up", disturbed)


def test_a_short_time_out_takes_nothing_back(cpu, db):
    workload = Matmul(256, 256, 256)
    first = metasched.tune(workload, cpu, trials=2, db=db, **SOUND)
    later = metasched.tune(workload, cpu, trials=3, db=db, timeout="1ms", **SOUND)
    with Database(db) as database:
        assert [record.verdict for record in database.trials()] == ["ok", "ok", "timeout"]
    assert (later.best, later.race) == (first.best, first.race)


def test_a_race_without_the_champion_is_not_stored(tuner, monkeypatch, caplog):
    champion = store(tuner, 0, Measurement(Status.OK, 1e-9))
    first = tuner.tune(SMALL, trials=1, **SOUND)
    store(tuner, 1, Measurement(Status.OK, 1.0))
    for method, trouble in ("enter", WorkerTimeout("too slow")), ("build", metasched.BuildError("not now")):
        with monkeypatch.context() as patch:
            disturb(patch, method, trouble, times=1)
            later = tuner.tune(SMALL, trials=2, **SOUND)
        assert (later.best, later.race) == (first.best, first.race)
    assert caplog.text.count(f"trial {champion.id}, could not race") == 2

    disturb(monkeypatch, "enter", signal.SIGSEGV, times=1)  # a crash that the kernel does not repeat
    assert champion.id in [entry.trial_id for entry in tuner.tune(SMALL, trials=2, **SOUND).race.entries]


def test_a_fault_that_the_kernel_repeats_takes_back_its_verdict(tuner):
    crashing = store(tuner, 0, Measurement(Status.OK, 1e-9), "illegal address")
    sound = store(tuner, 0, Measurement(Status.OK, 1.0))
    assert tuner.tune(SMALL, trials=2, **SOUND).best.id == sound.id
    assert tuner.database.trial(crashing.id).status is Status.CRASH
    assert tuner.database.doubtful_trials(SMALL, tuner.target) == []


def test_a_time_out_leaves_a_claim_unverified(tuner, monkeypatch):
    claim = store(tuner, 0, Measurement(Status.OK, 1e-9), verified=False)
    with monkeypatch.context() as patch, pytest.raises(metasched.TuningError, match="none of 1"):
        disturb(patch, "screen", WorkerTimeout("too slow"))
        tuner.tune(SMALL, trials=1, **SOUND)
    assert tuner.database.trial(claim.id) == claim
    assert tuner.tune(SMALL, trials=1, **SOUND).best.id == claim.id


@pytest.mark.parametrize("script", ["echo 'ld: cannot find -lm' >&2; exit 1", "echo text > kernel.so"])
def test_a_broken_linker_ends_the_run_and_costs_no_trial(script, tuner, linker):
    linker.write_text(f"#!/bin/sh\n{script}\n")
    linker.chmod(0o755)
    with pytest.raises(MachineError, match=r"linking failed: (ld: cannot find|it wrote no machine code)"):
        tuner.tune_many([SMALL, OTHER], trials=1, **SOUND)
    assert tuner.database.trials() == []
    linker.unlink()
    assert tuner.tune(SMALL, trials=1, **SOUND).new_trials == 1


@pytest.mark.parametrize(
    ("method", "trouble", "cause"),
    [
        ("screen", signal.SIGKILL, "SIGKILL"),
        ("enter", metasched.DeviceError("cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY"), "OUT_OF_MEMORY"),
        ("screen", metasched.MetaschedError("k.so: failed to map segment from shared object"), "map segment"),
        ("build", metasched.MetaschedError("RuntimeError: std::bad_alloc"), "bad_alloc"),
    ],
)
def test_a_fault_of_the_host_ends_the_run_and_changes_nothing(method, trouble, cause, tuner, monkeypatch):
    stored = store(tuner, 0, Measurement(Status.OK, 1e-9))
    disturb(monkeypatch, method, trouble)
    with pytest.raises(MachineError, match=cause):
        tuner.tune_many([SMALL, OTHER], trials=1 if method == "enter" else 2, time="10m", **SOUND)
    assert tuner.database.trials(SMALL) == [stored]
    assert tuner.database.trials(status="failed") == []


class ShortOfMemory(Planted):
    def lower(self, *_):
        return bytearray(1 << 60)


def test_a_builder_that_is_short_of_memory_costs_no_trial(tuner):
    with pytest.raises(MachineError, match="MemoryError"):
        tuner.tune(SMALL, trials=1, spaces=[ShortOfMemory()])
    assert tuner.database.trials() == []


def test_the_checkers_own_failure_is_no_verdict(cpu, monkeypatch):
    from metasched.measure.runner import Runner

    runner, numpy = Runner(cpu), VendorCall("NumPy", Role.DEFAULT)
    runner.prepare(SMALL)
    monkeypatch.setattr("metasched.kinds.matmul.cpu_harness._Fixture.judge", lambda _: 1 / 0)
    with pytest.raises(MachineError, match="the checker failed with ZeroDivisionError"):
        runner.screen(numpy)
    monkeypatch.setattr("numpy.matmul", lambda *_, **__: [][0])
    with pytest.raises(metasched.MetaschedError, match=r"^IndexError") as raised:
        runner.screen(numpy)
    assert not isinstance(raised.value, MachineError)


def test_failures_that_the_first_release_stored_are_tried_again(tuner):
    store(tuner, 0, Measurement(Status.BUILD_ERROR, error="linking failed: ld: cannot find -lm"))
    store(tuner, 1, Measurement(Status.CRASH, error="the process was killed by SIGKILL"), "zeros")
    store(tuner, 2, Measurement(Status.WRONG_RESULT, error="1 wrong element"))
    store(tuner, 3, Measurement(Status.BUILD_ERROR, error="the space rejects these decisions"))
    finalist = store(tuner, 4, Measurement(Status.OK, 1.0))
    entry = RaceEntry(1.0, None, 0.0, True, finalist.id)
    tuner.database.add_race(SMALL, tuner.target, Race((entry,), "race", 5, {}))
    tuner.database.disqualify(finalist.id, Measurement(Status.TIMEOUT, error="no result within 0.005 s"))

    result = tuner.tune(SMALL, trials=5, **SOUND)
    verdicts = [record.verdict for record in tuner.database.trials()]
    assert verdicts == ["ok", "wrong_result", "wrong_result", "build_error", "ok"]
    assert (result.new_trials, result.best.provisional, len(result.race.entries)) == (0, False, 3)


def test_a_library_that_won_is_used_and_raced_again_after_an_upgrade(tuner, monkeypatch, caplog):
    target, database, own = tuner.target, tuner.database, SOUND["spaces"]
    generated = RaceEntry(3.0, None, 0.0, True, store(tuner, 0, Measurement(Status.OK, 3.0)).id)
    searched = RaceEntry(1.0, None, 0.0, True, vendor=VendorCall("algorithm 3", Role.SEARCHED))
    default = RaceEntry(2.0, None, 0.0, True, vendor=VendorCall("NumPy", Role.DEFAULT))

    def loaded_after(*entries):
        database.add_race(SMALL, target, Race(entries, "race", 1, {"vendor": "NumPy 0.1"}))
        return metasched.load(SMALL, target, database, spaces=own)

    assert loaded_after(replace(generated, seconds=0.5), searched, default).record is not None
    assert not caplog.text
    assert loaded_after(generated, searched, replace(default, verified=False)).record is not None
    kernel = loaded_after(generated, searched, default)
    assert (kernel.name, kernel.record) == ("NumPy", None)
    assert_computes(kernel)
    assert "NumPy 0.1 won the race" in caplog.text

    with monkeypatch.context() as patch:  # a race that the library misses would make `load` worse
        disturb(patch, "enter", WorkerTimeout("too slow"), kind=VendorCall)
        assert tuner.tune(SMALL, trials=1, **SOUND).race.versions["vendor"] == "NumPy 0.1"
    raced, again = (tuner.tune(SMALL, trials=1, **SOUND) for _ in range(2))
    assert raced.race.versions["vendor"] == library_version(target)
    assert again.race == raced.race
