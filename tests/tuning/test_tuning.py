"""The tuning loop with real builders, a real runner and a real database."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
import tir_functions
import tvm
from oracle import assert_computes
from planted import FAULTS, Copies, Planted
from processes import children_of

import metasched
from metasched import Database, Matmul, Status
from metasched.baselines import library_version
from metasched.kinds.matmul.baselines import default_calls
from metasched.measure.runner_client import RunnerClient
from metasched.records import Measurement, Role, VendorCall
from metasched.tuning import confirmation

SMALL = Matmul(48, 40, 56)


def test_tunes_resumes_and_loads(target, db):
    before, reported = children_of(os.getpid()), []

    def note(progress):
        if progress.trial:
            with Database(db) as other:
                assert other.trial(progress.trial.id) == progress.trial  # committed before it is reported
            reported.append(progress.trial.id)

    with metasched.Tuner(target, db) as tuner:
        first = tuner.tune(SMALL, "replay-trace", trials=5, trials_per_iter=2, progress=note)
        more = tuner.tune(SMALL, "replay-trace", trials=7, progress=note)
        again = tuner.tune(SMALL, trials=7, progress=note)
        (summary,) = tuner.database.stats()
        stored = tuner.database.trials()
    assert children_of(os.getpid()) <= before
    assert [(r.trials, r.new_trials) for r in (first, more, again)] == [(5, 5), (7, 2), (7, 0)]
    assert (summary.by_status, summary.races) == ({"ok": 7}, 2)
    assert reported == [record.id for record in stored]
    assert again.best == more.best
    assert not more.best.provisional
    assert first.best.id in [entry.trial_id for entry in more.race.entries]
    assert more.baseline.name == ("NumPy" if target.kind == "cpu" else "cuBLAS")
    assert more.speedup == more.baseline.seconds / more.best.seconds
    # An interrupted search goes on as if it had not been.
    assert [r.decisions for r in stored] == [c.decisions for c in metasched.sample(SMALL, target, 7)]

    kernel = metasched.load(SMALL, target, db, vendor=False)
    assert kernel.name.startswith("matmul_nn_f32_48x40x56_")
    assert kernel.record.id == more.best.id
    assert_computes(kernel)
    assert_computes(metasched.load(SMALL, target, db))


def test_every_fault_costs_one_trial(target, db):
    workload = Matmul(33, 17, 300)
    result = metasched.tune(workload, target, trials=50, db=db, spaces=[Planted()], timeout=4)
    with Database(db) as database:
        trials = {FAULTS[record.decisions["fault"]]: record for record in database.trials()}
    assert {fault: record.status for fault, record in trials.items()} == {
        "none": Status.OK,
        **dict.fromkeys(FAULTS[1:7], Status.WRONG_RESULT),
        "endless loop": Status.TIMEOUT,
        "illegal address": Status.CRASH if target.kind == "cpu" else Status.RUN_ERROR,
        "no build": Status.BUILD_ERROR,
    }
    assert "1 wrong element on small-integer inputs; C[0, 32, 16]" in trials["edge element"].error
    assert "outside C" in trials["past the end"].error
    assert "random inputs" in trials["fp16 sums"].error
    assert "--timeout" in trials["endless loop"].error
    assert ("SIGSEGV" if target.kind == "cpu" else "ILLEGAL_ADDRESS") in trials["illegal address"].error
    assert "planted build failure" in trials["no build"].error
    assert all(record.seconds is None for fault, record in trials.items() if fault != "none")
    assert (result.best.id, result.trials, result.exhausted) == (trials["none"].id, len(FAULTS), True)
    assert_computes(metasched.load(workload, target, db, vendor=False, spaces=[Planted()]))


def test_a_stored_kernel_that_fails_as_a_finalist_is_disqualified(cpu, db):
    with Database(db) as database:
        lucky = Measurement(Status.OK, 1e-9)
        liar = database.add_trial(SMALL, cpu, "planted", {"fault": 1}, lucky, trace="[]", strategy="test")
        result = metasched.tune(SMALL, cpu, trials=2, db=database, spaces=[Planted(["none"])])
        assert result.best.decisions == {"fault": 0}
        assert database.trial(liar.id).status is Status.WRONG_RESULT


def test_trials_from_elsewhere_are_checked_before_the_race(cpu, db, monkeypatch):
    """The budget is met, and the fastest claims lack their space, are wrong, or cannot be built."""
    monkeypatch.setitem(confirmation._CHECKED, "cpu", 2)
    claims = [("absent", "none"), ("planted", "zeros"), ("planted", "no build"), *[("planted", "none")] * 3]
    with metasched.Tuner(cpu, db) as tuner:
        for copy, (space, fault) in enumerate(claims):
            decisions, claim = (
                {"fault": FAULTS.index(fault), "copy": copy},
                Measurement(Status.OK, 1e-9 * (1 + copy)),
            )
            tuner.database.add_trial(
                SMALL, cpu, space, decisions, claim, trace="[]", strategy="x", verified=False
            )
        result, again = (tuner.tune(SMALL, trials=6, spaces=[Copies(6)]) for _ in range(2))
        trials = tuner.database.trials()
    assert [record.verdict for record in trials] == [
        *("unverified", "wrong_result", "build_error"),
        *("ok", "ok", "unverified"),
    ]
    assert {entry.trial_id for entry in result.race.entries} == {trials[3].id, trials[4].id, None}
    assert min(trials[3].seconds, trials[4].seconds, result.best.seconds) > 1e-7
    assert (result.new_trials, result.best.provisional, again.best) == (0, False, result.best)


def test_raw_tir_functions_are_workloads(cpu, db):
    function = tir_functions.select()
    result = metasched.tune(function, cpu, trials=1, db=db)
    with metasched.Tuner(cpu, db) as tuner:
        assert tuner.tune(tvm.IRModule({"main": function}), trials=1).best == result.best
        assert tuner.tune_many([function, result.workload], trials=1).counts == {result.workload: 2}


def test_no_working_kernel_is_an_error(cpu, db):
    with pytest.raises(metasched.TuningError, match=r"none of 1 kernels.*planted build failure"):
        metasched.tune(SMALL, cpu, db=db, spaces=[Planted(["no build"])])
    with pytest.raises(metasched.NotTunedError, match=r"metasched\.tune"):
        metasched.load(SMALL, cpu, db)


def test_time_budget_lifts_the_trial_count_and_ends_the_search(cpu, db):
    result = metasched.tune(Matmul(200, 200, 200), cpu, time="0.01s", db=db)
    assert (result.stopped_by, result.trials) == ("time", 1)


@pytest.mark.parametrize("source", ["file", "stdin"])
def test_works_from_a_script_without_a_main_guard(source, target, db, tmp_path):
    """Python read from stdin has no main module to import again, as in a notebook."""
    script = tmp_path / "script.py"
    script.write_text(
        "import sys; sys.modules['torch'] = None\n"
        "import metasched\n"
        "print('started')\n"
        f"print(metasched.tune(metasched.Matmul(16, 16, 16), {target.kind!r}, trials=2, db={db!r}).trials)\n"
    )
    arguments, text = ([script], None) if source == "file" else (["-"], script.read_text())
    done = subprocess.run(
        [sys.executable, *arguments], input=text, capture_output=True, text=True, timeout=200
    )
    assert done.stdout.split() == ["started", "2"], done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "trials must be at least 1"),
        ({"trials": 2.5}, "whole number"),
        ({"seed": -1}, "seed"),
        ({"time": "soon"}, "duration"),
        ({"timeout": 0}, "duration"),
        ({"threads": 0}, "threads"),
        ({"strategy": "magic"}, "unknown strategy"),
        ({"spaces": ["magic"]}, "unknown space"),
        ({"spaces": ["hopper"]}, "no kernel for"),
        ({"target": "tpu"}, "unknown target"),
        ({"target": "cuda:sm_90a"}, "needs a device"),
        ({"workload": (8, 8, 8)}, "Matmul"),
        ({"workload": Matmul(400_000, 400_000, 8)}, "GiB"),
    ],
)
def test_bad_arguments(options, message, db):
    with pytest.raises(metasched.InputError, match=message):
        metasched.tune(**{"workload": SMALL, "target": "cpu", "db": db, **options})


VENDOR_WORKLOADS = [
    *(Matmul(96, 80, 64, dtype="f16", layout=layout) for layout in ("nn", "nt", "tn", "tt")),
    Matmul(33, 47, 29, batch=3, lda=40, stride_b=0, accumulate=True),
    Matmul(96, 80, 64, dtype="bf16", layout="nt", epilogue="bias+gelu_tanh"),
    Matmul(96, 80, 64, dtype="bf16", epilogue="bias+relu+mul", accumulate=True),
    Matmul(96, 80, 64, dtype="fp8", layout="nt", epilogue="silu"),
    Matmul(96, 80, 64, dtype="int8", layout="nt"),
    Matmul(96, 80, 64, precision="tf32"),
    Matmul(96, 80, 64, dtype="f64", epilogue="gelu"),
]


def test_vendor_calls_compute_the_workload(target):
    with closing(RunnerClient(target)) as runner:
        for workload in VENDOR_WORKLOADS:
            for call in default_calls(workload, target):
                measurement = runner.screen(workload, call)
                assert measurement.status is Status.OK, f"{workload} by {call.name}: {measurement.error}"


@pytest.mark.gpu
def test_library_search_is_stored_even_when_nothing_works(gpu, db):
    ragged, unsupported = Matmul(63, 65, 67, dtype="f16"), Matmul(32, 32, 32, dtype="uint32")
    with metasched.Tuner(gpu, db) as tuner:
        result = tuner.tune(ragged, trials=2)
        assert {entry.role for entry in result.race.entries} == set(Role)
        assert all(entry.cold_seconds > 0 for entry in result.race.entries)
        assert isinstance(tuner.database.library_search(ragged, gpu, library_version(gpu)).best, VendorCall)
        assert tuner.tune(unsupported, trials=2).baseline is None
        search = tuner.database.library_search(unsupported, gpu, library_version(gpu))
    assert (search.best, search.tried) == (None, 0)


def test_a_kernel_slower_than_a_sample_is_timed(cpu, db):
    result = metasched.tune(Matmul(400, 400, 400), cpu, db=db, spaces=[Planted(["none"])])
    assert result.best.status is Status.OK
