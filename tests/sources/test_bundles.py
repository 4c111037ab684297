"""Bundles: what they hold, where they run, and what they refuse."""

import dataclasses
import importlib.util
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tir_functions as tir
from folders import ROOT
from oracle import assert_computes
from processes import run, run_json
from untimed import tuned_without_a_race, won_by_the_library

import metasched
from metasched import BundleError, Database, InputError, Matmul, NotTunedError
from metasched.runtime.bundle import Bundle, kernel_id, write_bundle
from metasched.target import generic_gpu
from metasched.workload import as_workload

LINEAR = Matmul(16, 24, 40, layout="nt", epilogue="bias", min_m=1)
NARROW = Matmul(8, 24, 40, dtype="bf16")
LOST = Matmul(8, 24, 40)
OTHER_GPU = generic_gpu("sm_80")


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def here(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def bundled(here, tmp_path_factory):
    """Its database is `tuning.db`, beside it."""
    folder = tmp_path_factory.mktemp("bundle")
    db = folder / "tuning.db"
    for workload in (LINEAR, NARROW, as_workload(tir.embedding)):
        tuned_without_a_race(workload, here, db)
    won_by_the_library(LOST, here, db)
    tuned_without_a_race(NARROW, OTHER_GPU, db)
    assert len(run_json("bundle", "-o", folder / "kernels.zip", "--db", db)) == 5
    return folder / "kernels.zip"


def slim_environment(folder, packages):
    """A new virtual environment that holds metasched and these packages, with no compiler on its path."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "metasched").symlink_to(ROOT / "metasched")
    for name in packages:
        found = Path(next(iter(importlib.util.find_spec(name).submodule_search_locations)))
        for part in found.parent.glob(f"{found.name}*"):  # with its shared libraries and its metadata
            link = site.joinpath(*name.split(".")[:-1], part.name)
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(part)
    return folder / "bin/python"


SLIM_PROGRAM = """
import importlib.util, pickle, sys
import ml_dtypes, numpy as np
import metasched
assert not any(map(importlib.util.find_spec, ["tvm", "tvm_ffi", "sqlalchemy", "xgboost", "nvidia", "torch"]))
device, linear, narrow, function = pickle.load(sys.stdin.buffer)
x, w, bias = (np.random.default_rng(0).integers(-2, 3, each).astype("f") for each in [(5, 40), (24, 40), 24])

kernel = metasched.load(linear, device)
assert kernel.record and (kernel(x, w, bias=bias) == x @ w.T + bias).all()
a, b = np.ones((8, 40), ml_dtypes.bfloat16), np.ones((40, 24), ml_dtypes.bfloat16)
assert (metasched.load(narrow, device)(a, b) == 40).all()
lookup, table = metasched.load(function, device), np.arange(1600, dtype="f").reshape(50, 32)
assert (lookup(table, np.arange(20)) == table[:20]).all()
try:
    lookup(table, np.arange(20) + 31)
except metasched.InputError as error:
    print(error)
if device == "cpu":
    assert (metasched.matmul(x, w.T, bias=bias) == x @ w.T + bias).all()
    assert metasched.coverage()[0].kernel == kernel.name
try:
    metasched.load(linear, device, "tuning.db")
except metasched.InputError as error:
    print(error)
"""


def test_a_bundle_runs_without_the_tuner(here, bundled, tmp_path):
    on_gpu = ["cuda.bindings", "cuda.pathfinder"] * (here.kind == "cuda")
    python = slim_environment(tmp_path / "slim", ["numpy", "ml_dtypes", *on_gpu])
    done = subprocess.run(
        [python, "-c", SLIM_PROGRAM],
        input=pickle.dumps((here.kind, LINEAR, NARROW, as_workload(tir.embedding))),
        env={
            "METASCHED_DB": str(bundled),
            "PATH": "",
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        },
        cwd=tmp_path,
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert (
        b"holds the index 50" in done.stdout and b"only bundles can be read without sqlalchemy" in done.stdout
    )


def test_it_keeps_the_result_of_the_race(here, bundled):
    winner, ours = (metasched.load(LOST, here, bundled, vendor=vendor) for vendor in (True, False))
    assert (winner.record, winner.name) == (None, ours.record.baseline.name)
    assert_computes(winner)
    assert_computes(ours)


def test_pytorch_layers_take_it(here, bundled):
    import torch

    from metasched.torch import tune_linear_layers

    model = torch.nn.Sequential(torch.nn.Linear(40, 24), torch.nn.Linear(24, 8)).to(here.kind)
    x = torch.randn(3, 40, device=here.kind)
    expected = model(x)
    outcome = tune_linear_layers(model, [x], db=bundled, tokens=range(1, 17))
    assert (list(outcome.results), [each.n for each in outcome.failures]) == ([LINEAR], [8])
    with metasched.quiet():
        torch.testing.assert_close(model(x), expected)
    (served,) = (
        each
        for each in metasched.coverage()
        if each.workload == LINEAR.at(3) and each.device.startswith(here.kind)
    )
    assert served.kernel == metasched.load(LINEAR, here, bundled).name


def test_filters_and_several_targets(here, bundled, tmp_path):
    db, file = bundled.with_name("tuning.db"), tmp_path / "k.zip"
    assert [each.target for each in metasched.bundle(file, db=db, dtype="bf16")] == [here, OTHER_GPU]
    assert Bundle(file).targets == [here, OTHER_GPU]
    assert len(metasched.bundle(file, [NARROW], [OTHER_GPU, here], db)) == 2
    assert len(metasched.bundle(file, target=OTHER_GPU, db=db)) == 1
    with pytest.raises(NotTunedError, match=r"is for cuda: generic \(sm_80\), and not for"):
        metasched.load(NARROW, here, file)

    for arguments, error, message in [
        ({"target": "sm_75"}, NotTunedError, "tuned on sm_75"),
        ({"workloads": [NARROW, Matmul(3, 3, 3)]}, NotTunedError, "3x3x3"),
        ({"db": tmp_path / "none.db"}, NotTunedError, "no database"),
        ({"db": bundled}, InputError, "is a bundle"),
        ({"file": db}, InputError, "exists and is not a bundle"),
        ({"file": tmp_path / "no/folder.zip"}, InputError, "cannot write"),
    ]:
        with pytest.raises(error, match=message):
            metasched.bundle(**{"file": file, "db": db} | arguments)
    assert Bundle(file).targets == [OTHER_GPU]
    refused = run("tune", "8x8x8", "--target", "cpu", "--db", file)
    assert refused.returncode == 2 and "is a bundle" in refused.stderr


def retargeted(bundled, cpu, file, *changes):
    """The kernel for `LINEAR`, as if it had been tuned on other CPUs."""
    source = Bundle(bundled)
    (tuned,) = source.find(cpu, LINEAR)
    records = [dataclasses.replace(tuned.best, target=dataclasses.replace(cpu, **each)) for each in changes]
    with file.open("wb") as opened:
        entries = [dataclasses.replace(tuned, best=each) for each in records]
        write_bundle(opened, entries, {kernel_id(each): source.artifact(tuned.best) for each in records})
    return file


@pytest.mark.parametrize("here", ["cpu"], indirect=True)
def test_other_cpus(cpu, bundled, tmp_path, caplog):
    x, w, bias = (np.ones(shape, np.float32) for shape in [(4, 40), (24, 40), 24])
    for number, change in enumerate([{"arch": "avx1024"}, {"model": "Another"}]):
        file = retargeted(bundled, cpu, tmp_path / f"{number}.zip", change)
        with pytest.raises(NotTunedError, match=f"is for .*{next(iter(change.values()))}.*, and not for"):
            metasched.load(LINEAR, cpu, file)
        assert (metasched.matmul(x, w.T, bias=bias, db=file) == 41).all()
        assert ["and not for" in each for each in caplog.messages] == [True]
        caplog.clear()

    file = retargeted(bundled, cpu, tmp_path / "k.zip", {"cores": 64 * cpu.cores}, {"cores": 3 * cpu.cores})
    for _ in range(2):
        kernel = metasched.load(LINEAR, cpu, file)
        assert (kernel.record.target.cores, kernel.target) == (3 * cpu.cores, cpu)
        assert_computes(kernel)
    assert caplog.messages == [
        f"using kernels that were tuned for {3 * cpu.cores} CPU threads on {cpu.cores}; "
        "tuning here may find faster ones"
    ]


def test_a_database_serves_another_number_of_threads(cpu, db):
    tuned_without_a_race(LOST, dataclasses.replace(cpu, cores=cpu.cores + 5), db)
    assert_computes(metasched.load(LOST, cpu, db))
    with Database(db) as database:
        assert database.best(LOST, cpu) is None


def rewritten(bundled, file, edit):
    with zipfile.ZipFile(bundled) as old, zipfile.ZipFile(file, "w") as new:
        members = {name: old.read(name) for name in old.namelist()}
        edit(members)
        for name, content in members.items():
            new.writestr(name, content)


def with_manifest(**changes):
    return lambda members: members.update(
        {"manifest.json": json.dumps(json.loads(members["manifest.json"]) | changes)}
    )


def flip_a_kernel(members):
    name, content = members.popitem()
    members[name] = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]


@pytest.mark.parametrize("here", ["cpu"], indirect=True)
def test_damage_is_named_and_never_runs(cpu, bundled, tmp_path, caplog):
    file, whole = tmp_path / "kernels.zip", bundled.read_bytes()
    with pytest.raises(BundleError, match="cannot read the bundle"):
        metasched.load(LINEAR, cpu, file)
    for edit, message in [
        (with_manifest(format=2), "newer format 2.*upgrade metasched"),
        (with_manifest(entries=[]), "manifest fails its checksum"),
        (flip_a_kernel, "a kernel fails its checksum"),
        (dict.popitem, "is damaged"),
        (dict.clear, "is no bundle"),
    ]:
        rewritten(bundled, file, edit)
        with pytest.raises(BundleError, match=message):
            metasched.load(LINEAR, cpu, file)
    middle = len(whole) // 2
    for content in (b"", whole[:middle], whole[:middle] + bytes(4096) + whole[middle + 4096 :], b"<html>"):
        file.write_bytes(content)
        with pytest.raises(BundleError, match="is damaged"):
            metasched.load(LINEAR, cpu, file)

    with caplog.at_level(logging.WARNING):
        for n in (3, 4):
            assert (metasched.matmul(np.ones((2, 2)), np.ones((2, n)), db=file) == 2).all()
    assert len(caplog.messages) == 1 and "is damaged" in caplog.messages[0]
    rewritten(bundled, file, lambda members: None)  # packed anew, as a build system may
    assert_computes(metasched.load(LINEAR, cpu, shutil.move(file, tmp_path / "any name")))
