"""Ranges of M, sequence lengths, and the products of the backward pass."""

import ctypes
import json
import mmap
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from drawing import CPU_SPACES, draw_kernels
from oracle import build, expected_result, kernel_of, make_operands
from processes import run
from tvm import tirx

import metasched
from metasched import InputError, Matmul, Status, backward, buckets, truncated
from metasched.compiler.llvm import compile_for_cpu
from metasched.measure.runner_client import RunnerClient
from metasched.spaces import Program
from metasched.workload import LAYOUTS


def any_kernel(workload, target):
    return kernel_of(workload, target, build(workload, target, *metasched.sample(workload, target, 1)))


@pytest.mark.parametrize(
    ("least", "most", "cuts"),
    [
        (1, 4096, [(1, 16), (17, 64), (65, 256), (257, 1024), (1025, 4096)]),
        (100, 1100, [(100, 256), (257, 1100)]),
        (16, 40, [(None, 16), (17, 40)]),
        (7, 7, [(None, 7)]),
    ],
)
def test_buckets(least, most, cuts):
    found = buckets(Matmul(most, 8, 8, min_m=least))
    assert [(each.min_m, each.m) for each in found] == cuts
    assert all(buckets(each) == [each] for each in found)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Matmul(8, 8, 8, min_m=9), "least M"),
        (lambda: Matmul(8, 8, 8, min_m=0), "least M"),
        (lambda: Matmul(8, 8, 8, 2, min_m=1), "batch 1"),
        (lambda: Matmul(8, 8, 8, layout="tn", min_m=1), "nn or nt"),
        (lambda: backward(Matmul(8, 8, 8, min_m=1)), "sums over M"),
        (lambda: backward(Matmul(8, 8, 8, dtype="int8")), "floating-point"),
        (lambda: backward(Matmul(8, 8, 8, 2, stride_b=0)), "shares an input"),
        (lambda: truncated(Matmul(8, 8, 4), 5, "mk"), "sequence length"),
        (lambda: truncated(Matmul(8, 8, 8), 5, "b"), "among m, n and k"),
    ],
)
def test_what_cannot_be_derived(make, message):
    with pytest.raises(InputError, match=message):
        make()


def before_a_forbidden_page(values):
    pages = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + pages), mmap.PAGESIZE, 0) == 0
    array = memory[pages - values.nbytes : pages].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


@pytest.mark.parametrize("space", CPU_SPACES)
def test_a_ranged_kernel_touches_no_row_past_m(space, cpu):
    workload = Matmul(30, 40, 32, layout="nt", epilogue="add", min_m=2)
    for candidate in draw_kernels(space, workload, cpu, 0, 2):
        kernel = kernel_of(workload, cpu, build(workload, cpu, candidate))
        for m in range(2, 31):
            arrays = {n: before_a_forbidden_page(x) for n, x in make_operands(workload.at(m)).items()}
            kernel(arrays["a"], arrays["b"], out=arrays["c"], add=arrays["add"])
            np.testing.assert_allclose(arrays["c"], expected_result(workload, arrays), atol=1e-4)
    for m in (1, 31):
        with pytest.raises(InputError, match="takes 2 to 30"):
            kernel(np.ones((m, 32), np.float32), arrays["b"], add=np.ones((m, 40), np.float32))


def test_the_checker_catches_a_kernel_that_ignores_m(cpu):
    ranged = Matmul(12, 8, 8, min_m=3)
    (candidate,) = metasched.sample(ranged.at(12), cpu, 1)
    ((name, function),) = candidate.space.program(ranged.at(12), cpu, candidate.decisions).functions.items()
    deaf = tirx.PrimFunc([*function.params, tirx.Var("m", "int64")], function.body, attrs=function.attrs)
    with closing(RunnerClient(cpu)) as runner:
        measurement = runner.screen(ranged, compile_for_cpu(Program({name: deaf}), cpu))
    assert measurement.status is Status.WRONG_RESULT
    assert measurement.error.startswith("with M = 3: wrote")


def test_changing_batch_sizes_never_fall_back(target, db, caplog, monkeypatch):
    done = run(
        "tune", "1..40x24x32", "--layout", "nt", "--target", target.kind, "--trials", 1, "--db", db, "--json"
    )
    assert [(r["workload"]["min_m"], r["workload"]["m"]) for r in json.loads(done.stdout)] == [
        (1, 16),
        (17, 40),
    ]
    opened, original = [], metasched.Database.__init__
    monkeypatch.setattr(metasched.Database, "__init__", lambda *given: opened.append(1) or original(*given))
    weight = torch.randn(24, 32, device=target.kind)
    for m in [*range(1, 41)] * 2:
        x = torch.randn(m, 32, device=target.kind)
        torch.testing.assert_close(metasched.matmul(x, weight.T, db=db), x @ weight.T)
    assert (len(opened), caplog.messages) == (1, [])
    metasched.matmul(torch.randn(41, 32, device=target.kind), weight.T, db=db)
    assert "41x24x32" in caplog.text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_backward_products_accumulate_inside_full_size_buffers(layout, target):
    full = Matmul(12, 10, 9, batch=3, layout=layout)
    forward = truncated(full, 7, "mk")
    buffers, gradients = make_operands(full, 0), make_operands(full, 1)

    def used(arrays):
        return {n: arrays[n][tuple(map(slice, forward.operands[n].shape))] for n in "abc"}

    def logical(name, array):
        return array.swapaxes(1, 2) if forward.transposed(name) else array

    x, d = used(buffers), used(gradients)
    expected = {name: array.copy() for name, array in gradients.items()}
    logical("a", used(expected)["a"])[...] += d["c"] @ logical("b", x["b"]).swapaxes(1, 2)
    logical("b", used(expected)["b"])[...] += logical("a", x["a"]).swapaxes(1, 2) @ d["c"]
    for_a, for_b = (any_kernel(each, target) for each in backward(forward))
    factors_a = (d["c"], x["b"]) if layout[0] == "n" else (x["b"], d["c"])
    factors_b = (x["a"], d["c"]) if layout[1] == "n" else (d["c"], x["a"])
    for kernel, (left, right), name in ((for_a, factors_a, "a"), (for_b, factors_b, "b")):
        assert kernel.takes_in_place({"a": left, "b": right, "c": d[name]})
        kernel(left, right, out=d[name])
        np.testing.assert_allclose(gradients[name], expected[name], atol=1e-5)


def test_dispatch_finds_what_the_command_tuned_for_attention(db, caplog):
    options = ("--batch", 2, "--layout", "nt", "--seq-len", 5, "--seq-dims", "mn", "--backward")
    done = run("tune", "8x8x4", *options, "--target", "cpu", "--trials", 1, "--db", db, "--json")
    tuned = [Matmul.from_description(result["workload"]) for result in json.loads(done.stdout)]
    assert tuned[0] == replace(Matmul(5, 5, 4, 2, layout="nt"), ldc=8, stride_a=32, stride_b=32, stride_c=64)

    random = np.random.default_rng(0)
    q, k, dq, dk = (random.random((2, 8, 4), np.float32)[:, :5] for _ in range(4))
    scores = np.zeros((2, 8, 8), np.float32)
    expected_dq, used = dq + (q @ k.mT) @ k, scores[:, :5, :5]
    with metasched.record() as counts:
        assert metasched.matmul(q, k.mT, out=used, db=db) is used
        metasched.matmul(used, k, out=dq, accumulate=True, db=db)
        metasched.matmul(used.mT, q, out=dk, accumulate=True, db=db)
    assert (list(counts), caplog.messages) == (tuned, [])
    np.testing.assert_allclose(dq, expected_dq, rtol=1e-5)
    assert np.count_nonzero(scores) == 50
