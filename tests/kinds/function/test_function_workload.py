import json
import subprocess
import sys
from dataclasses import replace

import pytest
import tir_functions as tir
import tvm
import tvm_ffi
from tvm import relax, te, topi
from tvm.script import tirx as T

from metasched import InputError, Matmul
from metasched.kinds.function.wrapping import prim_func
from metasched.workload import as_workload, workload_from_description


def uses(function):
    return [parameter.use.value for parameter in as_workload(function).parameters]


def test_a_workload_passes_through():
    workload = Matmul(2, 3, 4)
    assert as_workload(workload) is workload


def test_parameters_are_told_apart():
    @T.prim_func(s_tir=True)
    def shifted(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32"), z: T.Buffer((8,), "float32")):
        for i in range(8):
            with T.sblock("both"):
                vi = T.axis.remap("S", [i])
                y[vi] = x[vi]
                z[vi] = y[7 - vi]

    assert uses(tir.row_sum()) == ["input", "output"]
    assert uses(tir.log_and_root()) == ["input", "output", "output"]
    assert uses(tir.axpy) == ["scalar", "input", "in-place"]
    assert uses(shifted) == ["input", "in-place", "output"]
    assert uses(tir.from_te(lambda x: [y := topi.exp(x), topi.sum(y)], (4, 4))) == [
        "input",
        "output",
        "output",
    ]


def test_a_function_is_the_same_workload_however_it_was_made():
    workload = as_workload(tir.embedding)
    parsed_again = tvm.script.from_source(tir.embedding.script())
    assert as_workload(parsed_again) == workload == as_workload(tvm.IRModule({"embedding": tir.embedding}))
    assert as_workload(tir.embedding.with_attr("op_pattern", 2)) == workload
    assert as_workload(tir.row_sum()) == as_workload(tir.row_sum()) != as_workload(tir.row_sum(columns=97))
    assert __file__.rpartition("/")[0] not in workload.ir
    assert tvm_ffi.structural_equal(prim_func(workload).body, tir.embedding.body, map_free_vars=True)


def test_only_the_stored_description_holds_the_ir():
    workload = as_workload(tir.embedding)
    assert str(workload) == f"embedding(f32[50x32], i64[20]) #{workload.fingerprint[:6]}"
    assert len(json.dumps(workload.describe()) + repr(workload)) < 600
    assert as_workload(tir.matmul(16)).flops == 2 * 16**3
    stored = json.dumps(workload.describe(defaults=False))
    assert workload_from_description(json.loads(stored)) == workload
    with pytest.raises(InputError, match="lacks its IR"):
        workload_from_description(workload.describe())
    with pytest.raises(InputError, match="cannot read the function"):
        workload_from_description(json.loads(stored) | {"parameters": [{"dtype": "float32"}]})

    script = (
        "import json, sys, metasched.workload as w; print(w.workload_from_description(json.load(sys.stdin)))"
    )
    script += "; assert 'tvm' not in sys.modules"
    listed = subprocess.run([sys.executable, "-c", script], input=stored, text=True, capture_output=True)
    assert (listed.stdout.strip(), listed.stderr) == (str(workload), "")


def test_stored_ir_that_cannot_be_trusted_is_refused():
    workload = as_workload(tir.embedding)
    for changes, message in [
        ({"tvm_version": "0.20.0"}, "stored by TVM 0.20.0"),
        ({"ir": workload.ir[:-20]}, "cannot be used"),
        ({"ir": as_workload(tir.axpy).ir}, "other parameters"),
        ({"ir": tvm.ir.save_json(calls_out)}, "calls tvm_call_packed"),
    ]:
        with pytest.raises(InputError, match=message):
            prim_func(replace(workload, **changes))


@T.prim_func(s_tir=True)
def calls_out(x: T.Buffer((8,), "float32")):
    with T.sblock("call"):
        T.call_packed("some.function", 1)
        x[0] = T.float32(0)


@T.prim_func(s_tir=True)
def no_blocks(x: T.Buffer((8,), "float32")):
    for i in range(8):
        x[i] = T.float32(0)


@T.prim_func(s_tir=True)
def ragged(x: T.Buffer((8,), "float32"), n: T.int32):
    for i in range(n):
        with T.sblock("fill"):
            vi = T.axis.spatial(8, i)
            x[vi] = T.float32(0)


def bound_to_threads():
    schedule = tvm.s_tir.Schedule(tir.embedding)
    schedule.bind(schedule.get_loops("lookup")[0], "threadIdx.x")
    return schedule.mod


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "64x64x64", "a workload is a metasched.Matmul or a TIR PrimFunc"),
        (lambda: tir.from_te(topi.exp, (te.var("n"), 4)), r"is dynamic: x0 has the shape \(n, 4\)"),
        (lambda: ragged, "is dynamic: the loop over i"),
        (lambda: tvm.IRModule({"embedding": tir.embedding, "axpy": tir.axpy}), r"2 functions \(axpy, embed"),
        (tvm.IRModule, "0 functions"),
        (lambda: relax.ExternFunc("f"), "not a TIR PrimFunc"),
        (lambda: calls_out, "calls tvm_call_packed"),
        (lambda: no_blocks, "no block to schedule"),
        (bound_to_threads, "already scheduled"),
        (lambda: tir.from_te(topi.identity, ((4,), "float8_e4m3fn")), "takes x0 as float8_e4m3fn"),
        (lambda: tir.from_te(topi.exp, (0, 4)), "no elements in x0"),
    ],
)
def test_what_cannot_be_tuned_says_why(make, message):
    with pytest.raises(InputError, match=message):
        as_workload(make())
