"""What a function's harness lets pass, and what it catches."""

from contextlib import closing

import numpy as np
import pytest
import tir_functions as tir
import tvm
from tvm import te, tirx, topi

import metasched
from metasched import Status, TuningError
from metasched.compiler.builder import Builder
from metasched.kinds.function.accesses import Body
from metasched.kinds.function.checks import FunctionHarness
from metasched.kinds.function.compiling import compile_function
from metasched.kinds.function.indices import Indices
from metasched.kinds.function.inputs import CASES, Inputs
from metasched.measure.runner import Runner
from metasched.records import Role, VendorCall
from metasched.runtime.executable import load_executable
from metasched.spaces import SPACES, Program
from metasched.workload import as_workload


def faults(function, impostor, target):
    """Of `impostor`'s unscheduled kernel, checked as one of `function`, for each case."""
    workload = as_workload(function)
    scheduled = SPACES["unscheduled"].replay(as_workload(impostor), target, {}).mod["main"]
    with closing(FunctionHarness(workload, target)) as harness:
        artifact = compile_function(Program({"impostor": scheduled}), workload, target)
        return [
            harness.check(load_executable(artifact, workload, target), case).fault for case in harness.cases
        ]


def summed(length, dtype, term=lambda x: x):
    def build(x):
        k = te.reduce_axis((0, length), "k")
        return te.compute((4,), lambda i: te.sum(term(x[i, k]), axis=k), "total")

    return tir.from_te(build, ((4, 1024), dtype))


def mapped(formula, length=40, dtype="float32"):
    return tir.from_te(lambda x: te.compute((length,), lambda i: formula(x, i), "y"), ((length,), dtype))


def test_one_missing_term_shows_even_in_half_precision(target):
    assert (
        "on small-integer inputs; total["
        in faults(summed(1024, "float16"), summed(1023, "float16"), target)[0]
    )


def test_lost_precision_shows(cpu):
    coarse = summed(1024, "float32", lambda x: x.astype("float16").astype("float32"))
    exact, signed, _ = faults(summed(1024, "float32"), coarse, cpu)
    assert exact is None and "on signed inputs" in signed


def test_nan_on_some_inputs_hides_nothing(cpu):
    logarithms = summed(1024, "float32", te.log), summed(1023, "float32", te.log)
    assert "on positive inputs" in faults(*logarithms, cpu)[2]
    root, tame = mapped(lambda x, i: te.sqrt(x[i])), mapped(lambda x, i: te.sqrt(te.abs(x[i])))
    assert "not nan" in faults(root, tame, cpu)[1]


@pytest.mark.parametrize("dtype", ["float32", "int32", "bool"])
def test_too_few_and_too_many_stores_show(target, dtype):
    copy, short, long = (mapped(lambda x, i: x[i], length, dtype) for length in (40, 39, 41))
    assert all("y[39]" in fault for fault in faults(copy, short, target))
    if dtype != "bool":  # whose poison is no value that a kernel could carry over
        assert faults(copy, long, target) == ["wrote 4 bytes outside y"] * 3


def test_a_changed_input_shows(cpu):
    def add_one(x, y):
        return tvm.script.from_source(f"""
@T.prim_func(s_tir=True)
def main(x: T.Buffer((8,), "int32"), y: T.Buffer((8,), "int32")):
    for i in range(8):
        with T.sblock("both"):
            vi = T.axis.remap("S", [i])
            y[vi] = x[vi] + 1
            {x}[vi] = {y}[vi]
""")

    assert faults(add_one("y", "y"), add_one("x", "y"), cpu) == ["changed the input x"] * 3


def test_a_function_that_cannot_be_checked_is_refused(cpu):
    with pytest.raises(TuningError, match="y is not finite on any of the test inputs"):
        FunctionHarness(as_workload(mapped(lambda x, i: te.sqrt(x[i] - 1000))), cpu)


@pytest.mark.parametrize(
    "function",
    [
        summed(1024, "float16"),
        tir.from_te(topi.sum, (30000,)),
        tir.from_te(lambda a, b: topi.sum(a, axis=1) / topi.sum(b, axis=1), (200, 128), (200, 128)),
        tir.from_te(lambda x: topi.greater(topi.sum(x * 0.1, axis=1), 0.0), (500, 64)),
        tir.from_te(lambda x: topi.max(topi.log(x), axis=1), (4, 256)),
        tir.from_te(lambda x: topi.argmax(x, axis=1), (4, 24)),
        tir.from_te(topi.floor_divide, ((64,), "int32"), ((64,), "int32")),
    ],
    ids=["half", "one number", "ill-conditioned", "step", "maximum of NaN", "ties", "divisors"],
)
def test_any_order_of_a_sum_passes_and_so_does_the_baseline(target, function):
    workload, runner = as_workload(function), Runner(target)
    runner.prepare(workload)
    candidates = metasched.sample(workload, target, 2, strategy="replay-trace")
    kernels = [Builder().build(workload, target, "rules", each.decisions) for each in candidates]
    outcomes = [runner.screen(each) for each in (*kernels, VendorCall("unscheduled", Role.DEFAULT))]
    assert kernels and {(each.status, each.error) for each in outcomes} == {(Status.OK, None)}


def through_a_temporary(table, ids):
    doubled = te.compute((11,), lambda i: 2 * ids[i] + 1)
    return te.compute((11,), lambda i: table[doubled[i]])


def lookup(formula):
    return lambda table, ids: te.compute((11,), lambda i: formula(table, ids[i], i))


@pytest.mark.parametrize(
    ("build", "safe", "required"),
    [
        (lookup(lambda table, at, i: table[at]), (0, 29), (0, 29)),
        (lookup(lambda table, at, i: table[at - 1]), (1, 30), None),
        (lookup(lambda table, at, i: table[at + i]), (0, 19), None),
        (lookup(lambda table, at, i: table[tirx.Select(at < 0, at + 30, at)]), (0, 29), None),
        (lookup(lambda table, at, i: te.if_then_else(at < 30, table[at], 0.0)), (0, 60), None),
        (lambda table, ids: topi.take(table, ids, mode="clip"), (0, 60), None),
        (through_a_temporary, (0, 14), None),
    ],
)
def test_indices_are_drawn_from_all_that_is_in_range(build, safe, required):
    function = tir.from_te(build, (30,), ((11,), "int32"))
    indices, ids = Indices(function, Body(function)), function.params[1]
    assert (indices.safe_bounds()[ids], indices.required_bounds().get(ids)) == (safe, required)
    drawn = np.concatenate([Inputs(as_workload(function)).draw(case)[1] for case in CASES])
    assert safe[0] <= drawn.min() and safe[1] / 2 < drawn.max() <= safe[1]


def test_a_scatter_gets_distinct_places():
    assert all(len(set(Inputs(as_workload(tir.scatter)).draw(case)[1])) == 6 for case in CASES)
