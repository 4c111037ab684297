import base64
import json
import shutil

import numpy as np
import pytest
import tir_functions as tir
from stock_tuning import tune_tir

import metasched
from metasched import Database, InputError, NotTunedError, Target
from metasched.meta_schedule import import_folder
from metasched.meta_schedule.folders import RECORDS, WORKLOADS
from metasched.meta_schedule.line_reader import LineReader
from metasched.workload import as_workload


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """As TVM writes it, with three records of a matmul and one of a lookup."""
    folder = tmp_path_factory.mktemp("work_dir")
    tune_tir(tir.matmul(), folder, "json", 3)
    tune_tir(tir.embedding, folder, "json", 1)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def counts(outcome):
    return outcome.imported, outcome.duplicates, outcome.problems


def test_records_arrive_once_and_win_only_when_tune_has_checked_them(folder, db, cpu):
    assert counts(import_folder(folder, db)) == (4, 0, [])
    with Database(db) as database:
        trials = database.trials(target=cpu)
        assert [each.workload for each in trials] == [as_workload(tir.matmul())] * 3 + [
            as_workload(tir.embedding)
        ]
        assert [each.seconds for each in trials] == [
            np.mean(record[1]) for _, record in lines(folder / RECORDS)
        ]
        assert {(each.verdict, each.space) for each in trials} == {("unverified", "rules")}
        assert database.best_records() == []
    with pytest.raises(NotTunedError):
        metasched.load(tir.matmul(), cpu, db)

    # As Windows tools save them.
    for name, encoding in [(WORKLOADS, "utf-8-sig"), (RECORDS, "utf-16")]:
        (folder / name).write_text((folder / name).read_text() + "\n", encoding, newline="\r\n")
    assert counts(import_folder(folder / RECORDS, db, "cpu")) == (0, 4, [])

    result = metasched.tune(tir.embedding, cpu, "replay-trace", trials=1, db=db)
    assert (result.best.strategy, result.best.verified, result.new_trials) == ("meta-schedule", True, 0)


def test_each_unusable_record_is_reported_and_the_rest_are_kept(folder, db):
    (_, good), *_ = lines(folder / RECORDS)
    trace, times, target, arguments = good
    graph = json.loads(base64.b64decode(lines(folder / WORKLOADS)[0][1])[8:])
    for node in graph["nodes"]:
        if node["type"] == "tirx.For":
            node["data"]["extent"] = 0  # the index of None
    old = {"root": 1, "nodes": [{"type_key": ""}], "attrs": {"tvm_version": "0.14.0"}}
    with (folder / WORKLOADS).open("a") as file:
        for module in (old, graph):
            print(
                json.dumps(["1", base64.b64encode(bytes(8) + json.dumps(module).encode()).decode()]),
                file=file,
            )
        print('["1", "eyJyb290', file=file)
    bad = [
        ([0, [trace, [1e10], target, arguments]], "could not build or run"),
        ([0, [trace, None, target, arguments]], "no time in seconds, but null"),
        ([0, [trace, [float("nan")], target, arguments]], "no time in seconds"),
        ([0, [trace, times, None, arguments]], "names no target"),
        ([0, [trace, times, {"kind": "metal"}, arguments]], "only llvm and cuda"),
        ([0, [trace, times, {"kind": "abacus"}, arguments]], "cannot read its target"),
        ([0, [[trace[0], [[10**6, 0]]], times, target, arguments]], "belongs to no instruction"),
        ([1, good], "trace cannot be replayed"),
        ([2, good], f"on line 3 of {WORKLOADS}, is unusable: TVM 0.14.0 wrote it"),
        ([3, good], "on line 4"),
        ([4, good], "on line 5"),
        ([5, good], f"it is for workload 5, and {WORKLOADS} has 5"),
        ({"a": 1}, "no MetaSchedule record"),
    ]
    intact = (folder / RECORDS).read_text()
    (folder / RECORDS).write_text("".join(json.dumps(line) + "\n" for line, _ in bad) + intact[:-40])

    outcome = import_folder(folder, db)
    assert (outcome.imported, outcome.duplicates) == (3, 0)
    expected = [*enumerate((reason for _, reason in bad), 1), (len(bad) + 4, "cut short")]
    for problem, (number, reason) in zip(outcome.problems, expected, strict=True):
        assert problem.startswith(f"{folder / RECORDS}, line {number}: ") and reason in problem


def test_the_named_device_takes_the_records_that_are_for_it():
    remote = Target("cpu", "Xeon", "avx512", 8)
    arguments = as_workload(tir.embedding), [[], []], [1.0]
    for described in ({"kind": "llvm"}, None):
        assert LineReader().trial(*arguments, described, remote).target == remote
    with pytest.raises(InputError, match=r"it is for cuda: .*, not for cpu: Xeon"):
        LineReader().trial(*arguments, {"kind": "cuda", "arch": "sm_80"}, remote)


def test_another_folder_is_refused_before_a_database_is_made(tmp_path, db):
    with pytest.raises(InputError, match=f"there is no {WORKLOADS} in"):
        import_folder(tmp_path, db)
    assert not Database.exists(db)
