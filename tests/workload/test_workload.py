import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metasched import InputError, Matmul
from metasched.database.tasks import workload_key
from metasched.durations import parse_seconds
from metasched.workload import DTYPES, parse_shape


@pytest.mark.parametrize(
    "alias", ["f16", "fp16", "half", "torch.float16", " Float16 ", np.float16, np.dtype("e")]
)
def test_dtype_aliases(alias):
    assert Matmul(1, 2, 3, dtype=alias).dtype == "float16"


def test_default_output_types():
    changed = {name: out for name in DTYPES if (out := Matmul(1, 1, 1, dtype=name).out_dtype) != name}
    assert changed == {"int8": "int32", "float8_e4m3fn": "bfloat16"}


@pytest.mark.parametrize(
    ("layout", "a", "b"),
    [("nn", (2, 5), (5, 3)), ("nt", (2, 5), (3, 5)), ("tn", (5, 2), (5, 3)), ("tt", (5, 2), (3, 5))],
)
def test_operands_are_shaped_as_stored(layout, a, b):
    shapes = {
        name: each.shape
        for name, each in Matmul(2, 3, 5, 7, layout=layout, epilogue="bias+add+add").operands.items()
    }
    assert shapes == {
        "a": (7, *a),
        "b": (7, *b),
        "c": (7, 2, 3),
        "bias": (3,),
        "add": (7, 2, 3),
        "add2": (7, 2, 3),
    }


def test_equal_computations_are_equal():
    plain = Matmul(1, 8, 16, dtype="f32", epilogue=("bias", "scale(2,0)"))
    spelt_out = Matmul(
        np.int64(1),
        8,
        16,
        1,
        "float",
        "fp32",
        "NN",
        "Bias + scale(+2.0)",
        precision="strict",
        lda=3,
        ldb=8,
        stride_a=5,
    )
    assert (
        plain == spelt_out == pickle.loads(pickle.dumps(plain)) == Matmul.from_description(plain.describe())
    )
    assert hash(plain) == hash(spelt_out)


def test_the_stored_key_never_changes():
    assert Matmul(4, 5, 6, dtype="bf16", layout="nt", ldc=8).describe(defaults=False) == {
        "kind": "matmul",
        "m": 4,
        "n": 5,
        "k": 6,
        "dtype": "bfloat16",
        "out_dtype": "bfloat16",
        "layout": "nt",
        "ldc": 8,
    }
    assert workload_key(Matmul(4, 5, 6)) == "d2cb9d674307293ddb3e98a5168855a9147a35a129de971c476ad075540ab707"


def test_every_field_is_in_the_key():
    changes = {
        "m": 9,
        "n": 9,
        "k": 9,
        "batch": 3,
        "dtype": "f16",
        "out_dtype": "f16",
        "layout": "nt",
        "epilogue": "relu",
        "precision": "tf32",
        "accumulate": True,
        "lda": 9,
        "ldb": 9,
        "ldc": 9,
        "stride_a": 0,
        "stride_b": 0,
        "stride_c": 99,
        "constant": True,
    }
    base = {"m": 8, "n": 8, "k": 8, "batch": 2}
    unbatched = {"min_m", "weights", "scaling", "invariant", "gate", "norm"}
    assert changes.keys() == Matmul(**base).describe().keys() - {"kind", *unbatched}
    assert workload_key(Matmul(8, 8, 8, invariant=True)) != workload_key(Matmul(8, 8, 8))
    assert workload_key(Matmul(8, 8, 8, min_m=1)) != workload_key(Matmul(8, 8, 8))
    fusions = [{}, {"gate": "silu"}, {"gate": "gelu"}, {"norm": 1e-5}, {"norm": 1e-6}]
    assert len({workload_key(Matmul(8, 8, 8, layout="nt", **each)) for each in fusions}) == len(fusions)
    keys = {workload_key(Matmul(**base | {name: value})) for name, value in changes.items()}
    assert len(keys | {workload_key(Matmul(**base))}) == len(changes) + 1


def test_names_say_what_a_kernel_is():
    assert Matmul(4096, 4096, 4096, dtype="bf16", layout="nt").name == "matmul_nt_bf16_4096x4096x4096"
    fused = Matmul(2, 3, 4, 5, "int8", "f16", "tn", "bias+gelu", accumulate=True, lda=7)
    assert fused.name == "matmul_tn_i8_to_f16_b5_2x3x4_bias_gelu_acc_strided"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"m": 0}, "m must be at least 1"),
        ({"n": -3}, "n must be at least 1"),
        ({"k": 2.5}, "k must be a whole number"),
        ({"batch": True}, "batch must be a whole number"),
        ({"m": 2**31}, "at most"),
        ({"m": 2**30, "k": 2**30}, "1 TiB"),
        ({"dtype": "complex64"}, "unknown dtype"),
        ({"dtype": "tf32"}, "precision tf32"),
        ({"out_dtype": "int32"}, "cannot give"),
        ({"out_dtype": "fp8"}, "cannot give"),
        ({"layout": "xy"}, "unknown layout"),
        ({"epilogue": "bias+magic"}, "unknown epilogue step 'magic'"),
        ({"epilogue": "bias+"}, "unknown epilogue step ''"),
        ({"epilogue": "scale"}, "wrong arguments"),
        ({"epilogue": "scale(nan)"}, "must be a number"),
        ({"epilogue": "cast(int8)"}, "not supported"),
        ({"epilogue": [3]}, "strings"),
        ({"epilogue": ["gelu"] * 4}, "at most"),
        ({"dtype": "int8", "epilogue": "gelu"}, "floating-point out_dtype"),
        ({"dtype": "f16", "precision": "tf32"}, "is for float32"),
        ({"precision": "fast"}, "unknown precision"),
        ({"accumulate": "no"}, "True or False"),
        ({"lda": 7}, "lda must be at least 8"),
        ({"batch": 2, "stride_c": 9}, "overlap"),
    ],
)
def test_bad_workloads(arguments, message):
    with pytest.raises(InputError, match=message):
        Matmul(**{"m": 8, "n": 8, "k": 8} | arguments)


@pytest.mark.parametrize("text", ["4x5x6", "4X5X6", "4×5×6", "4,5,6", " 4 x 5 x 6 "])
def test_shapes(text):
    assert parse_shape(text) == (4, 5, 6)


@pytest.mark.parametrize(
    ("text", "seconds"), [("60s", 60), ("3m", 180), ("1h30m", 5400), ("500ms", 0.5), ("7", 7), (2.5, 2.5)]
)
def test_durations(text, seconds):
    assert parse_seconds("time", text) == seconds


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(
    st.text()
    | st.text("0123456789x,.+-()e sm")
    | st.from_regex(r"(scale|cast|bias)\(.{0,8}\)", fullmatch=True)
)
def test_parsers_give_a_valid_value_or_an_input_error(text):
    for parse, valid in (
        (parse_shape, lambda shape: min(shape) > 0),
        (lambda value: parse_seconds("time", value), lambda seconds: seconds > 0),
        (lambda value: Matmul(1, 1, 1, epilogue=value), lambda w: Matmul.from_description(w.describe()) == w),
    ):
        try:
            value = parse(text)
        except InputError:
            continue
        assert valid(value)
