"""`metasched plan`, and the model behind its estimates."""

import json
import os
import shlex
from dataclasses import replace

import pytest
from processes import run
from stored import H200, add

from metasched import Database, Matmul
from metasched.records import Baseline
from metasched.tuning import planning
from metasched.tuning.expectation import expected_seconds, modelled_seconds
from metasched.tuning.planning import Prospect, judged, totals
from metasched.tuning.roofline import Roofline

ROOFLINE = Roofline.known(H200)
LARGE = Matmul(4096, 4096, 4096, dtype="bf16", layout="nt")


def test_plan_measures_and_its_command_tunes(target, db, tmp_path):
    (file := tmp_path / "my shapes.csv").write_text("m,n,k,count\n32,32,32,3\n")
    arguments = ("plan", file, "--layout", "nt", "--target", target.kind, "--trials", 2, "--db", db, "--json")
    done = run(*arguments)
    ((before,), lines) = json.loads(done.stdout), done.stderr.splitlines()
    assert (before["count"], before["share"], before["bound"], before["stored_gain"]) == (
        3,
        1,
        "launch",
        None,
    )
    assert before["floor_seconds"] < before["expected_seconds"] <= before["baseline"]["seconds"]
    assert not os.path.exists(db)

    (tuned,) = json.loads(run(*shlex.split(lines[-1])[1:], "--json").stdout)
    assert (tuned["workload"], tuned["trials"]) == (before["workload"], 2)
    (after,) = json.loads(run(*arguments).stdout)
    assert after["stored_gain"] == after["expected_gain"] == pytest.approx(max(1, tuned["speedup"]))
    assert after["tuning_seconds"] == 0 < before["tuning_seconds"]


def test_what_cannot_be_measured_is_named_and_the_rest_goes_on(cpu, monkeypatch):
    monkeypatch.setattr(Roofline, "of", lambda _: None)
    huge, heavy, light = Matmul(2**18, 2**18, 8), Matmul(16, 16, 16), Matmul(8, 8, 8)
    with Database(":memory:") as database:
        found = list(planning.plan({light: 1, heavy: 1, huge: 1}, cpu, database, seconds=0.01))
    assert [each.workload for each in found] == [huge, heavy, light]
    assert "GiB" in found[0].problem and "time was up" in found[2].problem
    assert (found[1].library.name, found[1].expected) == ("NumPy", None)
    assert totals(found) == (found[1].library.seconds,) * 3


@pytest.mark.parametrize(
    ("m", "n", "k", "microseconds"),
    [(4096, 4096, 4096, 175), (2048, 14336, 4096, 301), (8192, 8192, 8192, 1359)],
)
def test_the_model_is_near_the_races_of_an_h200(m, n, k, microseconds):
    modelled = modelled_seconds(replace(LARGE, m=m, n=n, k=k), ROOFLINE)
    assert modelled * 1e6 == pytest.approx(microseconds, rel=0.05)


@pytest.mark.parametrize(
    ("m", "n", "bound"), [(1, 64, "launch"), (1, 8192, "memory"), (2048, 8192, "compute")]
)
def test_the_model_is_above_the_floor_and_the_launch(m, n, bound):
    workload = replace(LARGE, m=m, n=n)
    floor = ROOFLINE.least_seconds(workload)
    assert ROOFLINE.bound(workload) == bound
    assert floor + 2.2e-6 < modelled_seconds(workload, ROOFLINE) < 2 * floor + 2.2e-6
    assert modelled_seconds(replace(workload, k=4095), ROOFLINE) > modelled_seconds(workload, ROOFLINE)


def record_of(workload, seconds, library=None, method="race with pauses; in context"):
    with Database(":memory:") as database:
        record = add(database, 1, seconds, H200, workload)
    return replace(record, provisional=False, method=method, baseline=library and Baseline("cuBLAS", library))


def test_similar_records_correct_the_model():
    near, far = replace(LARGE, m=2048), replace(LARGE, m=8)
    records = [record_of(each, 4 * modelled_seconds(each, ROOFLINE)) for each in (near, far)]
    assert expected_seconds(LARGE, ROOFLINE, records) == pytest.approx(2 * modelled_seconds(LARGE, ROOFLINE))


@pytest.mark.parametrize("method", ["race; in context", "race with pauses; back to back"])
def test_records_of_another_method_do_not_correct_the_model(method):
    records = [record_of(LARGE, 1.0, method=method)]
    assert expected_seconds(LARGE, ROOFLINE, records) == modelled_seconds(LARGE, ROOFLINE)


@pytest.mark.parametrize(
    ("modelled", "speedup", "missing", "stored", "expected"),
    [
        (8, None, 64, None, 8),
        (12, None, 64, None, 10),
        (8, 2, 32, 5, 5),
        (2, 2, 0, 5, 5),
        (8, 0.5, 32, 10, 8),
    ],
)
def test_nothing_is_expected_to_be_slower_than_what_there_is(modelled, speedup, missing, stored, expected):
    found = Prospect(LARGE, 3, library=Baseline("cuBLAS", 10))
    found = judged(found, H200, modelled, speedup and record_of(LARGE, 1, speedup), missing)
    assert (found.stored, found.expected, found.tuning_seconds > 0) == (stored, expected, missing > 0)
    assert totals([found]) == (30, 3 * (stored or 10), 3 * expected)


@pytest.mark.parametrize("model", ["NVIDIA H20", "NVIDIA H20-3e", "NVIDIA A10G", "NVIDIA GeForce RTX 4090"])
def test_a_card_that_is_not_listed_has_no_peak(model, monkeypatch):
    clocks = {"CLOCK_RATE": 1_980_000, "MEMORY_CLOCK_RATE": 3_201_000, "GLOBAL_MEMORY_BUS_WIDTH": 6016}
    monkeypatch.setattr("metasched.runtime.cuda_driver.gpu_attribute", lambda _, name: clocks[name])
    assert Roofline.of(H200).peak_flops(LARGE) == ROOFLINE.peak_flops(LARGE)
    assert Roofline.of(replace(H200, model=model)) is Roofline.known(replace(H200, model=model)) is None
