"""What every kind of workload must do: describe, tune, store, export, import, load and bundle."""

import ctypes
import json
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import tir_functions as tir

import metasched
from metasched import Database, Experts, GroupedMatmul, InputError, Matmul, Status, Tuner
from metasched.baselines import baselines_of
from metasched.spaces import SPACES
from metasched.spaces.base import trace_as_python
from metasched.workload import KINDS, as_workload, kind_part, workload_from_description

random = np.random.default_rng(0)


def small(*shape):
    return random.integers(-2, 3, shape).astype(np.float32)


@dataclass
class Example:
    workload: object
    inputs: list
    keywords: dict
    expected: np.ndarray


def matmul_example():
    a, b, bias = small(24, 40), small(32, 40), small(32)
    return Example(Matmul(24, 32, 40, layout="nt", epilogue="bias"), [a, b], {"bias": bias}, a @ b.T + bias)


def quantized_example():
    a, codes, scales = small(5, 64).astype(np.float16), random.integers(0, 16, (24, 64)), small(24, 2)
    workload = Matmul(5, 24, 64, dtype="f16", out_dtype="f32", layout="nt", weights="int4:g32")
    expected = a @ ((codes - 8) * scales.repeat(32, axis=1)).T
    return Example(workload, [a, metasched.pack("int4:g32", codes, scales)], {}, expected.astype(np.float32))


def function_example():
    table, ids = small(50, 32), random.integers(0, 50, 20)
    return Example(as_workload(tir.embedding), [table, ids], {}, table[ids])


def grouped_example():
    a, b, ends = small(7, 16), small(3, 8, 16), np.array([2, 2, 7], np.int32)
    return Example(
        GroupedMatmul(7, 8, 16, 3), [a, b, ends], {}, np.concatenate([a[:2] @ b[0].T, a[2:] @ b[2].T])
    )


def experts_example():
    # Gates are multiples of 128, where silu is relu to the last bit.
    x, gate_up, down, ids = 128 * small(1, 16), small(4, 16, 16), small(4, 16, 8), np.array([[3, 1]])
    shares, (gate, up) = np.float32([[0.5, 2]]), np.split(gate_up[ids[0]] @ x[0], 2, axis=1)
    expected = np.einsum("te,ei,ehi->th", shares, np.maximum(gate, 0) * up, down[ids[0]])
    return Example(Experts(1, 16, 8, 4, 2), [x, gate_up, down, ids, shares], {}, expected)


EXAMPLES = {
    "matmul": matmul_example,
    "quantized": quantized_example,
    "function": function_example,
    "grouped": grouped_example,
    "experts": experts_example,
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def tuner(request, tmp_path_factory):
    with Tuner(request.getfixturevalue(request.param), tmp_path_factory.mktemp("db") / "tuning.db") as tuner:
        yield tuner


@pytest.fixture(scope="module", params=[*KINDS, "quantized"])
def example(request):
    return EXAMPLES[request.param]()


@pytest.fixture(scope="module")
def result(tuner, example):
    return tuner.tune(example.workload, "replay-trace", trials=2)


def assert_runs(example, target, db):
    for vendor in (True, False):
        kernel = metasched.load(example.workload, target, db, vendor=vendor)
        assert type(kernel) is metasched.Kernel
        np.testing.assert_array_equal(kernel(*example.inputs, **example.keywords), example.expected)
        out = np.full_like(example.expected, 77)
        assert kernel(*example.inputs, out=out, **example.keywords) is out
        np.testing.assert_array_equal(out, example.expected)
        with pytest.raises(InputError, match="has shape"):
            kernel(example.inputs[0][:, :-1], *example.inputs[1:], **example.keywords)
    return kernel


def test_describe(example, cpu):
    workload = example.workload
    stored = json.loads(json.dumps(workload.describe(defaults=False)))
    assert workload_from_description(stored) == pickle.loads(pickle.dumps(workload)) == workload
    assert KINDS[stored["kind"]] is type(workload)
    assert workload.symbol.isidentifier() and workload.distance(workload) == 0
    assert [each.shape for each in workload.operands.values() if each.written] == [example.expected.shape]
    assert sum(each.data_bytes for each in workload.operands.values()) >= workload.bytes_moved > 0
    assert all(
        SPACES[each.name] is each and each.suits(workload) == (each.quantized == workload.quantized)
        for each in kind_part(workload.kind, "spaces").SPACES
    )
    features = kind_part(workload.kind, "features")
    assert features.workload_features(workload, cpu) or not features.HAS_PRIOR


def test_tune_and_store(tuner, example, result):
    assert [each.status for each in tuner.database.trials(example.workload)] == [Status.OK] * result.trials
    assert tuner.database.best(example.workload, tuner.target) == result.best
    alike = tuner.database.workloads(kind=example.workload.kind)
    assert [each for each in alike if each.quantized == example.workload.quantized] == [example.workload]
    calls = baselines_of(example.workload).default_calls(example.workload, tuner.target)
    assert result.baseline.name in [each.name for each in calls]
    assert "sch." in trace_as_python(example.workload, result.best.trace)


def test_load(tuner, example, result):
    assert assert_runs(example, tuner.target, tuner.database).record == result.best


def test_export_and_import(tuner, example, result, tmp_path):
    tuner.database.export_records(tmp_path / "records.jsonl", example.workload)
    with Database(tmp_path / "other.db") as other:
        other.import_records(tmp_path / "records.jsonl")
        record = assert_runs(example, tuner.target, other).record
    assert (record.decisions, record.seconds) == (result.best.decisions, result.best.seconds)


def test_bundle(tuner, example, result, tmp_path):
    assert metasched.bundle(tmp_path / "k.zip", [example.workload], db=tuner.database) == [result.best]
    record = assert_runs(example, tuner.target, tmp_path / "k.zip").record
    assert record.to_json() == result.best.to_json()


def test_export_as_a_library(tuner, example, result, tmp_path):
    (kernel,) = metasched.export(tmp_path / "out", [example.workload], db=tuner.database)["kernels"]
    function = getattr(ctypes.CDLL(str(tmp_path / "out/libkernels.so")), kernel["symbol"])
    inputs, out = iter(example.inputs), np.zeros_like(example.expected)
    arrays = [
        out
        if each.passed_by == "out"
        else example.keywords.get(name)
        if each.passed_by == "keyword"
        else next(inputs).data
        if each.packed
        else next(inputs)
        for name, each in example.workload.operands.items()
    ]
    if tuner.target.kind == "cpu":
        assert function(*(ctypes.c_void_p(each.ctypes.data) for each in arrays)) == 0
    else:
        import torch

        copies = [
            torch.from_numpy(each).cuda() for each in (*arrays, np.zeros(kernel["workspace_bytes"], np.int8))
        ]
        assert function(*(ctypes.c_void_p(each.data_ptr()) for each in copies), None) == 0
        out = next(copy for copy, array in zip(copies, arrays, strict=False) if array is out).cpu().numpy()
    np.testing.assert_array_equal(out, example.expected)
