"""Exported libraries, used from processes that cannot import metasched."""

import ctypes
import json
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest
from drawing import draw_kernels
from folders import SUPPORT
from processes import run

import metasched
from metasched import Database, InputError, Matmul, NotTunedError, Status
from metasched.records import Measurement
from metasched.target import generic_gpu

symbol = attrgetter("symbol")

WORKLOADS = [
    Matmul(300, 264, 1100, dtype="f16", layout="nt", epilogue="bias"),
    Matmul(200, 72, 64, dtype="f16", min_m=17),
    Matmul(33, 20, 18, 3, ldc=24),
    Matmul(33, 20, 18, 3, ldc=28),
]


def store(db, target, workloads):
    with Database(db) as database:
        for workload in workloads:
            space = "cpu_packed" if target.kind == "cpu" else "fma" if workload.batch > 1 else "hopper"
            space = "mma" if space == "hopper" and target.arch != "sm_90a" else space
            (kernel,) = draw_kernels(space, workload, target, 0, 1)
            timed = Measurement(Status.OK, 1e-6)
            database.add_trial(workload, target, space, kernel.decisions, timed, trace="", strategy="test")


def test_a_library_runs_without_the_tuner_or_the_database(target, db, tmp_path):
    store(db, target, WORKLOADS)
    metasched.export(tmp_path / "written", db=db)
    Path(db).unlink()
    folder = (tmp_path / "written").rename(tmp_path / "moved")
    used = subprocess.run(
        [sys.executable, SUPPORT / "use_exported.py", folder], capture_output=True, text=True
    )
    assert used.returncode == 0, used.stderr
    assert used.stdout.split() == [*(each.name for each in WORKLOADS[:2]), *map(symbol, WORKLOADS[2:])]
    assert (
        "tvm" not in subprocess.run(["ldd", folder / "libkernels.so"], capture_output=True, text=True).stdout
    )


def test_gpu_kernels_are_exported_without_a_gpu(db, tmp_path, gpu):
    store(db, generic_gpu("sm_90a"), WORKLOADS[:2])
    manifest = metasched.export(tmp_path / "out", target="sm_90a", db=db)
    assert json.loads((tmp_path / "out/manifest.json").read_text())["target"]["arch"] == "sm_90a"
    assert all("wgmma" in (tmp_path / "out" / each["source"]).read_text() for each in manifest["kernels"])
    subprocess.run(["c++", "-fsyntax-only", "-xc++", tmp_path / "out/kernels.h"], check=True)
    ranged = getattr(ctypes.CDLL(str(tmp_path / "out/libkernels.so")), WORKLOADS[1].name)
    assert ranged(*map(ctypes.c_void_p, (16, 16, 16, 16, 0, 0))) == -1
    assert gpu or ranged(*map(ctypes.c_void_p, (16, 16, 16, 17, 0, 0))) == 100  # CUDA_ERROR_NO_DEVICE


def test_a_symbol_depends_on_its_workload_alone():
    epilogues = ("scale(2)", "scale(3)", "scale(2,1)", "cast(f16)", "cast(bf16)")
    alike = [Matmul(8, 8, 8, epilogue=each) for each in epilogues]
    alike += [Matmul(8, 8, 8, 2, **{name: size}) for name in ("lda", "stride_c") for size in (80, 96)]
    assert len(set(map(symbol, alike))) == len(alike)
    # Users' programs link against these.
    assert symbol(alike[0]) == "matmul_nn_f32_8x8x8_scale_7f385ff3ba1d"
    assert symbol(Matmul(8, 8, 8, epilogue="bias+gelu", lda=8)) == "matmul_nn_f32_8x8x8_bias_gelu"


def test_what_is_not_exported(cpu, db, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(NotTunedError, match="no tuned matmul"):
        metasched.export(out, db=db)
    store(db, cpu, WORKLOADS[2:3])
    with pytest.raises(NotTunedError, match="300x264x1100"):
        metasched.export(out, WORKLOADS[:3], db=db)
    store(db, generic_gpu("sm_80"), WORKLOADS[2:3])
    with pytest.raises(InputError, match="one target"):
        metasched.export(out, db=db)
    assert not out.exists()

    arguments = "export", "33x20x18", "-o", out, "--target", "cpu", "--db", db, "--json"
    assert [each["symbol"] for each in json.loads(run(*arguments).stdout)] == [symbol(WORKLOADS[2])]
    again = run(*arguments)
    assert (again.returncode, (out / "manifest.json").exists()) == (2, True)
    assert "not an empty folder" in again.stderr
