"""Tables at a terminal's width."""

import re

import pytest

from metasched.cli.output import print_table

HEADER = ["id", "workload", "target", "time", "TFLOPS", "vs vendor", "space", "cause"]
NUMERIC = ["id", "time", "TFLOPS", "vs vendor"]
GPU, CPU = "cuda NVIDIA H100 80GB HBM3 (sm_90a)", "cpu Some Long-Named Processor [23.49] (avx2, 2 cores)"


def rows(*targets):
    workload = "2048x14336x4096 bf16 nt bias+gelu weights=int4:g128"
    return [
        [12345 + i, workload, each, "347.1 us", "692.9", "1.07x", "cpu_packed", ""]
        for i, each in enumerate(targets)
    ]


@pytest.mark.parametrize("width", [50, 80, 120])
@pytest.mark.parametrize("table", [rows(GPU, GPU), rows(GPU, CPU)], ids=["one target", "two"])
def test_they_fit_and_break_no_word(table, width, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    print_table(HEADER, table, NUMERIC)
    text = re.sub("\033\\[[01]m", "", capsys.readouterr().out)
    assert max(map(len, text.splitlines())) <= width
    assert {word for row in table for cell in row for word in str(cell).split()} <= set(text.split())
    assert text.count("347.1 us") == 2


def test_a_pipe_gets_one_line_a_row(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")  # readline exports it, whatever a child writes to
    print_table(HEADER, rows(*[GPU] * 2500), NUMERIC)
    assert [GPU in line for line in capsys.readouterr().out.splitlines()] == [False] + [True] * 2500


def test_workloads_that_differ_only_in_size_keep_one_line_each(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    table = [[f"{m}x128256x4096 bf16 nt bias+gelu", "347.1 us", "1.07x"] for m in (1, 2048)]
    print_table(["workload", "time", "gain"], table, ["time", "gain"])
    shared, _, *lines = capsys.readouterr().out.splitlines()
    assert shared == "every workload: bf16 nt bias+gelu"
    assert [line.split() for line in lines] == [
        [f"{m}x128256x4096", "347.1", "us", "1.07x"] for m in (1, 2048)
    ]
