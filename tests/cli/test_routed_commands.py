"""Grouped products and experts on the command line."""

import json

import pytest
from processes import run_json
from typer.testing import CliRunner

from metasched import Experts, GroupedMatmul, InputError
from metasched.cli import app, tune
from metasched.shape_files import count_workloads


class Reached(Exception):
    pass


def workloads_of(arguments, monkeypatch):
    """Those that `tune` would search for."""

    def stop(rows):
        raise Reached(list(count_workloads(rows)))

    monkeypatch.setattr(tune, "count_workloads", stop)
    with pytest.raises(Reached) as reached:
        CliRunner().invoke(app, ["tune", "--target", "cpu", *arguments.split()], catch_exceptions=False)
    return reached.value.args[0]


def test_every_field_is_an_option(monkeypatch):
    options = "--experts 4 --top-k 2 --activation gpt-oss --interleaved --bias --routing 4,0,1,1 --dtype bf16"
    fields = {"interleaved": True, "bias": True, "routing": [4, 0, 1, 1], "weights": "mxfp4"}
    assert workloads_of(f"1..64x64x32 {options} --weights mxfp4", monkeypatch) == [
        Experts(tokens, 64, 32, 4, 2, "bf16", "gpt-oss", **fields) for tokens in (range(1, 17), range(17, 65))
    ]
    assert workloads_of("8x16x32 --groups 3 --backward", monkeypatch) == [
        GroupedMatmul(8, 16, 32, 3),
        GroupedMatmul(8, 32, 16, 3, layout="nn"),
        GroupedMatmul(8, 16, 32, 3, layout="tn"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--experts 4", "top_k is missing"),
        ("--experts 4 --top-k 2 --groups 2", "Experts takes no groups"),
        ("--groups 4 --epilogue relu", "GroupedMatmul takes no epilogue"),
        ("--groups 4 --seq-len 2", "only a matmul can be truncated"),
        ("--activation gelu", "Matmul takes no activation"),
    ],
)
def test_options_of_another_kind_are_named(options, message, monkeypatch):
    with pytest.raises(InputError, match=message):
        workloads_of(f"8x16x32 {options}", monkeypatch)


def test_a_layer_is_benchmarked_and_reported(tmp_path, db):
    layer = Experts(1, 16, 8, 4, 2, routing="skew:1")
    (file := tmp_path / "layers.csv").write_text("tokens,hidden,inner,experts,top_k\n1,16,8,4,2\n")
    (figures,) = run_json("bench", file, "--routing", "skew:1", "--target", "cpu", "--trials", 1, "--db", db)
    assert figures["workload"] == layer.describe() and figures["baseline"] == "NumPy"
    assert figures["vs_default"] > 0 and figures["roofline_fraction"] > 0
    (best,) = json.loads(CliRunner().invoke(app, ["db", "best", "--db", db, "--json"]).stdout)
    assert best["workload"] == layer.describe()
    assert CliRunner().invoke(app, ["report", "-o", str(tmp_path / "page.html"), "--db", db]).exit_code == 0
    assert str(layer) in (tmp_path / "page.html").read_text()
