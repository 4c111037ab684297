"""`weights=` and `scaling=` as fields of a workload, wherever workloads are written."""

import json

import pytest
from quantized import WEIGHT_FORMATS
from typer.testing import CliRunner

from metasched import InputError, Matmul, backward, read_shapes, truncated
from metasched.cli import app
from metasched.service.models import JobRequest
from metasched.service.settings import Limits

PLAIN = {"m": 4, "n": 40, "k": 256, "dtype": "bf16", "layout": "nt"}
INT4, BLOCK = Matmul(**PLAIN, weights="int4:g128"), Matmul(**PLAIN | {"dtype": "fp8"}, scaling="block")


def test_the_defaults_give_the_old_keys():
    fp8 = Matmul(8, 8, 8, dtype="fp8", scaling=" Tensor", weights=None)
    assert fp8 == Matmul(8, 8, 8, dtype="fp8", scaling=None) and fp8.name == "matmul_nn_fp8_8x8x8"
    assert fp8.describe(defaults=False).keys() == {"kind", "m", "n", "k", "dtype", "out_dtype"}


def test_each_format_and_scaling_has_a_key_and_a_name_of_its_own():
    workloads = [Matmul(**PLAIN, weights=name) for name in (None, *WEIGHT_FORMATS)]
    workloads += [Matmul(**PLAIN | {"dtype": "fp8"}, scaling=name) for name in ("tensor", "row", "block")]
    for view in (str, repr, lambda each: each.symbol, lambda each: json.dumps(each.describe(defaults=False))):
        assert len(set(map(view, workloads))) == len(workloads)
    assert all(each.symbol.isidentifier() for each in workloads)
    assert Matmul(**PLAIN, weights=" INT4:G128") == INT4
    assert not Matmul(**PLAIN, min_m=1).covers(INT4)


def test_the_traffic_is_that_of_the_packed_weights():
    assert Matmul(1, 4096, 4096, dtype="bf16", layout="nt", weights="int4:g128").bytes_moved == (
        4096 * 4096 * 4.25 / 8 + 2 * 2 * 4096
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": "int4"}, "unknown weight format 'int4'; use one of int4:g32, "),
        ({"weights": "int4:g64", "k": 96}, "K must be a multiple of 64, and 96 is not"),
        ({"weights": "nvfp4", "k": 24}, "K must be a multiple of 16, and 24 is not"),
        ({"weights": "int8", "dtype": "f32"}, "dtype f16 or bf16 for the activations, not float32"),
        ({"weights": "int8", "layout": "nn"}, "need layout nt"),
        ({"weights": "int8", "batch": 2}, "need batch 1"),
        ({"weights": "int8", "ldb": 512}, "no pitch"),
        ({"scaling": "row"}, "scaling row is for dtype fp8, not bfloat16"),
        ({"scaling": "column", "dtype": "fp8"}, "unknown scaling 'column'"),
        ({"scaling": "block", "dtype": "fp8", "layout": "tn"}, "scaling block needs layout nt"),
    ],
)
def test_what_cannot_be_is_refused_with_the_reason(changes, message):
    with pytest.raises(InputError, match=message):
        Matmul(**PLAIN | changes)


def test_derived_workloads():
    assert truncated(INT4, 2) == INT4.at(2)
    with pytest.raises(InputError, match="no backward pass"):
        backward(INT4)
    with pytest.raises(InputError, match="cannot be truncated"):
        truncated(INT4, 128, "k")


def test_shape_files_the_command_line_and_the_http_api_take_them(tmp_path):
    file = tmp_path / "shapes.csv"
    file.write_text(
        "m,n,k,dtype,layout,weights,scaling\n4,40,256,bf16,nt,int4:g128,\n4,40,256,fp8,nt,,block\n"
    )
    assert [row.workload for row in read_shapes(file)] == [INT4, BLOCK]

    for workload, options in (
        (INT4, "--dtype bf16 --weights int4:g128"),
        (BLOCK, "--dtype fp8 --scaling block"),
    ):
        shown = CliRunner().invoke(app, f"sample 4x40x256 --layout nt --target cpu -n 1 --json {options}")
        assert json.loads(shown.stdout)[0]["workload"] == workload.describe()

    request = JobRequest(workloads=[PLAIN | {"weights": "int4:g128"}])
    assert '"weights": "int4:g128"' in json.dumps(request.normalised(Limits()))
