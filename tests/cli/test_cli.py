"""The command line, as separate processes."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest
from processes import COMMAND, run, run_json

from metasched import Database

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
SHAPE = ["24x40x32", "--dtype", "half", "--layout", "nt", "--epilogue", "bias+relu", "--target", "cpu"]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    db = tmp_path_factory.mktemp("cli") / "tuning.db"
    (result,) = run_json("tune", *SHAPE, "--trials", 3, "--db", db)
    return db, result


def test_tune_and_queries_agree(tuned):
    db, result = tuned
    workload = {"batch": 1, "m": 24, "n": 40, "k": 32, "dtype": "float16", "layout": "nt"}
    assert result["workload"].items() >= workload.items()
    assert (result["trials"], result["baseline"]["name"], result["best"]["status"]) == (3, "NumPy", "ok")
    assert run_json("db", "best", "24x40x32", "--dtype", "f16", "--target", "cpu", "--db", db) == [
        result["best"]
    ]
    assert [trial["id"] for trial in run_json("db", "list", "--db", db)] == [1, 2, 3]
    assert run_json("db", "stats", "--db", db)[0]["by_status"] == {"ok": 3}
    assert run_json("db", "best", "--target", "cuda", "--db", db) == []
    assert run_json("db", "list", "--status", "failed", "--db", db) == []
    assert run_json("tune", *SHAPE, "--trials", 3, "--db", db)[0]["new_trials"] == 0


@pytest.mark.parametrize(("command", "rows"), [("best", 1), ("list", 3), ("stats", 1)])
def test_tables(command, rows, tuned):
    header, *lines = run("db", command, "--db", tuned[0]).stdout.splitlines()
    assert "workload" in header
    assert ["24x40x32 f16 nt bias+relu" in line for line in lines] == [True] * rows


def test_show_rebuilds_the_source_when_the_cache_is_empty(tuned, tmp_path):
    shown = run("db", "show", 2, "--db", tuned[0], env=os.environ | {"METASCHED_CACHE": str(tmp_path)}).stdout
    for part in (
        "tile_rows=",
        "sch.sample_categorical(",
        "sch.vectorize(",
        "define",
        "matmul_nt_f16_24x40x32_bias_relu",
    ):
        assert part in shown


def test_show_gives_the_races_time_and_each_part_alone(tuned):
    db, result = tuned
    show = ("db", "show", result["best"]["id"], "--db", db)
    (shown,) = run_json(*show, "--summary")
    assert shown.items() >= result["best"].items() and shown.keys().isdisjoint({"trace", "source"})
    summary = run(*show, "--summary").stdout
    assert f"NumPy; gain {result['speedup']:.2f}x" in summary and "bound by" in summary
    assert len(summary.splitlines()) < 15
    source = run(*show, "--source").stdout
    assert "define" in source and "sch.vectorize(" not in source and "source:" not in source


def test_shapes_says_which_values_were_defaults(tmp_path):
    (file := tmp_path / "shapes.csv").write_text("m,n,k,dtype\n1,2,3,f16\n4,5,6,\n")
    done = run("shapes", file, "--json")
    assert [each["defaults"] for each in json.loads(done.stdout)] == [["layout"], ["dtype", "layout"]]
    assert "no dtype for 1 of 2 workloads; f32 is the default" in done.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["db", "best"]])
def test_quick_commands_load_nothing_heavy(arguments, tuned):
    command = [sys.executable, "-X", "importtime", "-m", "metasched", *arguments]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"METASCHED_DB": str(tuned[0])}
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in loaded
    assert not loaded & {"tvm", "numpy", "alembic", "torch", "cuda"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune 0x4x4", "m must be at least 1"),
        ("tune -4x4x4", "m must be at least 1"),
        ("tune 4x4x4 --server http://localhost:1 --db x", "does not go with"),
        ("tune 4x-4x4", "n must be at least 1"),
        ("tune 9..4x4x4", "least M"),
        ("tune 4x4x4 --seq-len 5", "sequence length"),
        ("tune 4x4", "cannot read the shape"),
        ("tune 4.5x4x4", "cannot read the shape"),
        ("tune 400000x400000x8", "GiB"),
        ("tune 4x4x4 --dtype f7", "unknown dtype"),
        ("tune 4x4x4 --layout up", "unknown layout"),
        ("tune 4x4x4 --epilogue tanh", "unknown epilogue"),
        ("tune 4x4x4 --trials 0", "trials"),
        ("tune 4x4x4 --trials many", "--trials"),
        ("tune 4x4x4 --time never", "duration"),
        ("tune 4x4x4 --strategy luck", "unknown strategy"),
        ("tune 4x4x4 --target cuda", "no CUDA GPU"),
        ("tune 4x4x4 --db .", "not a database"),
        ("sample 4x4x4 --target cuda:sm_12", "unknown GPU architecture"),
        ("bench missing.csv", "cannot read missing.csv"),
        ("db show 7", "no trial 7"),
        ("db best --db missing.db", "no database at"),
    ],
)
def test_bad_input_exits_2_and_creates_nothing(arguments, message, tmp_path):
    environment = os.environ | NO_GPU | {"METASCHED_DB": str(tmp_path / "default.db")}
    done = run(*arguments.split(), cwd=tmp_path, env=environment)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_sample_compiles_for_a_gpu_that_is_not_there():
    arguments = ("4096x4096x4096", "--dtype", "bf16", "--layout", "nt", "--target", "cuda:sm_90a", "-n", 2)
    candidates = run_json(
        "sample", *arguments, "--space", "hopper", "--compile", "--trace", env=os.environ | NO_GPU
    )
    assert [(each["space"], each["status"]) for each in candidates] == [("hopper", "ok")] * 2
    assert candidates[0]["name"].startswith("matmul_nt_bf16_")
    assert "sample_categorical" in candidates[0]["trace"]


def test_a_small_space_says_that_it_is_exhausted(db):
    done = run("tune", "1x1x1", "--target", "cpu", "--db", db)
    assert done.returncode == 0
    assert "the design space is exhausted" in done.stdout
    assert re.search(r"^trial 1/64 .* TFLOPS, [\d.]+x NumPy$", done.stderr, re.MULTILINE)
    assert "\033" not in done.stderr


def test_a_terminal_gets_a_live_line(db):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "tune", *SHAPE, "--trials", "2", "--db", db]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    ) as process:
        os.close(theirs)
        screen = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):
            while chunk := terminal.read(4096):
                screen += chunk
    assert process.returncode == 0
    assert re.search(rb"2/2 trials, best .* TFLOPS, [\d.]+x NumPy", screen)
    assert b"\033[" in screen


def test_doctor():
    findings = {each["check"]: each for each in run_json("doctor", env=os.environ | NO_GPU)}
    assert [findings[check]["state"] for check in ("TVM", "CPU", "database", "CUDA compiler")] == ["ok"] * 4
    assert findings["GPU"]["state"] == "missing"
    assert "--target cpu" in findings["GPU"]["detail"]


def test_bench_runs_a_group_and_resumes(target, db, tmp_path):
    (file := tmp_path / "suite.csv").write_text("group,m,n,k\nsquare,32,32,32\nodd,9,7,5\n")
    arguments = ("bench", file, "--target", target.kind, "--trials", 2, "--db", db)
    (figures,) = run_json(*arguments, "--group", "odd")
    with Database(db) as database:
        (best,) = database.best_records()
    assert (figures["workload"]["m"], figures["seconds"], figures["vs_default"]) == (
        9,
        best.seconds,
        best.speedup,
    )
    assert figures["tflops"] == 2 * 9 * 7 * 5 / best.seconds / 1e12
    assert figures["relative_error"] < 1e-6
    assert figures["roofline_fraction"] * (1 + 1e-9) >= figures["bandwidth_fraction"] > 0

    report = run(*arguments).stdout
    with Database(db) as database:
        assert [(each.trials, each.races) for each in database.stats()] == [(2, 1), (2, 1)]
        speedups = [record.speedup for record in database.best_records()]
    assert re.search(rf"^all +2 +{(speedups[0] * speedups[1]) ** 0.5:.2f}x", report, re.MULTILINE)
    assert report.partition("losses")[2].count("f32") == sum(speedup < 1 for speedup in speedups)
    assert "square, odd" in run(*arguments, "--group", "round").stderr
