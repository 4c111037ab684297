"""`metasched.matmul`, and its PyTorch operator."""

import logging
import shlex
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from oracle import build, kernel_of
from processes import run
from untimed import tuned_without_a_race

import metasched
from metasched import Database, InputError, Kernel, Matmul
from metasched.dispatch import selection
from metasched.dispatch.operands import result_shape
from metasched.dispatch.views import Product
from metasched.runtime.arrays import NumpyArrays
from metasched.shape_files import count_workloads
from metasched.tuning import tuner


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


VIEWS = {
    "plain": (numbers(6, 8), numbers(8, 10), Matmul(6, 10, 8)),
    "transposed": (numbers(8, 6).T, numbers(10, 8).T, Matmul(6, 10, 8, layout="tt")),
    "sliced": (
        numbers(7, 12)[1:, 3:11],
        numbers(20, 8)[::2].T,
        Matmul(6, 10, 8, layout="nt", lda=12, ldb=16),
    ),
    "strided, reversed": (numbers(6, 16)[:, ::2], numbers(8, 10)[::-1], Matmul(6, 10, 8)),
    "linear layer": (numbers(2, 3, 8), numbers(10, 8).T, Matmul(6, 10, 8, layout="nt")),
    "shared b": (numbers(2, 5, 8)[:, :3], numbers(8, 10), Matmul(3, 10, 8, 2, stride_a=40, stride_b=0)),
    "broadcast": (numbers(2, 1, 6, 8), numbers(3, 8, 10), Matmul(6, 10, 8, 6)),
    "heads": (numbers(6, 2, 8).swapaxes(0, 1), numbers(2, 8, 10), Matmul(6, 10, 8, 2, lda=16, stride_a=8)),
    "vector, matrix": (numbers(8), numbers(2, 8, 10), Matmul(1, 10, 8, 2, stride_a=0)),
    "vectors": (numbers(8), numbers(8), Matmul(1, 1, 8)),
}


@pytest.mark.parametrize("case", VIEWS)
def test_views_become_workloads(case, cpu):
    a, b, workload = VIEWS[case]
    found = Product.of(NumpyArrays(), a, b)
    assert found.workload == workload
    assert case == "broadcast" or (np.shares_memory(found.a, a) and np.shares_memory(found.b, b))
    kernel = kernel_of(workload, cpu, build(workload, cpu, *metasched.sample(workload, cpu, 1)))
    np.testing.assert_array_equal(kernel(found.a, found.b).reshape(result_shape(a, b)), a @ b, strict=True)


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_untuned_operands_of_every_kind(db):
    with metasched.quiet():
        for a, b in [
            *(pair[:2] for pair in VIEWS.values()),
            (numbers(0, 8), numbers(8, 3)),
            (numbers(2, 0), numbers(0, 3)),
            (numbers(2, 3, dtype=complex), numbers(3, 2, dtype=complex)),
            (numbers(2, 3, dtype=np.float16), numbers(3, 2, dtype=np.float16)),
        ]:
            np.testing.assert_array_equal(metasched.matmul(a, b, db=db), a @ b, strict=True)
        hundreds = np.full((2, 2), 100, np.int8)
        assert metasched.matmul(Foreign(hundreds), Foreign(hundreds), db=db).tolist() == [[20000] * 2] * 2
    assert not Database.exists(db)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (numbers(2, 3), numbers(3, 2, dtype=np.float64), "convert one"),
        (numbers(2, 3), numbers(2, 3), "cannot multiply"),
        (np.float32(1), numbers(2, 3), "cannot multiply"),
        (numbers(2, 2, 3), numbers(3, 3, 2), "do not broadcast"),
    ],
)
def test_wrong_operands(a, b, message):
    with pytest.raises(InputError, match=message):
        metasched.matmul(a, b)


def test_a_miss_warns_once_with_a_command_that_works(db, caplog):
    a, b = numbers(5, 12)[:, :7], numbers(9, 7).T
    with caplog.at_level(logging.WARNING, "metasched"), metasched.record(f"{db}.jsonl") as counts:
        with metasched.quiet():
            metasched.matmul(a, b, db=db)
        assert not caplog.messages
        for _ in range(2):
            metasched.matmul(a, b, db=db)
    (message,) = caplog.messages
    workload = Matmul(5, 9, 7, layout="nt", lda=12)
    assert count_workloads(metasched.read_shapes(f"{db}.jsonl")) == counts == {workload: 3}
    assert run(*shlex.split(message.partition("run: metasched")[2]), "--trials", 1).returncode == 0
    assert metasched.load(workload, "cpu", db).workload == workload


def test_racing_threads_tune_once_and_then_touch_no_database(db, monkeypatch, caplog):
    searches, tune = [], tuner.tune

    def short_search(*arguments, **options):
        searches.append(tune(*arguments, trials=1, **options))

    monkeypatch.setattr(tuner, "tune", short_search)
    a, b = numbers(11, 12), numbers(12, 13)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: metasched.matmul(a, b, db=db, autotune=True), range(4)))
    results.append(metasched.matmul(a, b, db=db))
    monkeypatch.setattr(selection, "load_part", None)
    monkeypatch.setattr(metasched.Database, "__init__", None)
    results.append(metasched.matmul(a, b, db=db))
    assert len(searches) == 1
    assert [each for each in caplog.messages if "too busy" not in each] == []
    assert all((result == a @ b).all() for result in results)


def test_a_failed_search_is_remembered(db, monkeypatch, caplog):
    def fail(*_, **__):
        raise metasched.TuningError("nothing works")

    monkeypatch.setattr(tuner, "tune", fail)
    for _ in range(2):
        assert metasched.matmul(numbers(1, 17), numbers(17), db=db, autotune=True).shape == (1,)
    assert caplog.text.count("nothing works") == 1


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 4), (4, 5)),
        ((2, 3, 4), (4, 5)),
        ((4,), (2, 4, 5)),
        ((2, 1, 3, 4), (3, 4, 2)),
        ((3, 4), (4,)),
        ((4,), (4,)),
    ],
)
def test_gradients(shapes, db):
    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    with metasched.quiet():
        assert torch.autograd.gradcheck(lambda a, b: metasched.matmul(a, b, db=db), operands)


def test_linear_layers_are_tuned_swapped_and_compiled(target, db):
    from metasched.torch import TunedLinear, matmul, tune_linear_layers

    linear = torch.nn.Linear(16, 16)
    model = torch.nn.Sequential(linear, torch.nn.ReLU(), linear).to(target.kind)
    x = torch.randn(2, 4, 16, device=target.kind)
    expected, names = model(x), list(model.state_dict())
    outcome = tune_linear_layers(model, [x], db, trials=1)
    assert outcome.counts == {Matmul(8, 16, 16, layout="nt", epilogue="bias"): 2}
    assert (type(linear), list(model.state_dict())) == (TunedLinear, names)
    assert selection.choose(*outcome.counts, "cpu" if target.kind == "cpu" else "cuda:0", db, False).tuned

    with metasched.quiet():
        torch.testing.assert_close(model(x), expected)
        torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected)
        torch.library.opcheck(matmul, (x.requires_grad_(), linear.weight.detach().T.requires_grad_(), db))
    with pytest.raises(InputError, match="move one"):
        metasched.matmul(x, numbers(16, 2))


def test_warm_calls_skip_the_checks_only_for_like_operands(cpu, db, monkeypatch):
    a, b, bias = numbers(2, 3, 8), numbers(10, 8).T, numbers(10)
    tuned_without_a_race(Matmul(6, 10, 8, layout="nt", epilogue="bias"), cpu, db)
    checked, call = [], Kernel.__call__
    monkeypatch.setattr(
        Kernel, "__call__", lambda *given, **named: checked.append(1) or call(*given, **named)
    )
    unaligned = np.zeros(a.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(a.shape)
    unaligned[...] = a
    for left, shift, checks in [
        (a, bias, 1),
        (a + 1, bias * 2, 1),
        (unaligned, bias, 2),
        (a, numbers(20)[::2], 3),
        (a, numbers(20)[::2], 4),
        (a, bias, 4),
    ]:
        np.testing.assert_array_equal(
            metasched.matmul(left, b, bias=shift, db=db), left @ b + shift, strict=True
        )
        assert len(checked) == checks
    with pytest.raises(InputError, match="bias must have shape"):
        metasched.matmul(a, b, bias=numbers(9), db=db)


def test_out_of_any_layout(db):
    a, b = numbers(2, 6, 8), numbers(8, 10)
    with metasched.quiet():
        for out in (numbers(10, 6, 2).T, numbers(2, 6, 20)[..., ::2], numbers(2, 7, 10)[:, 1:]):
            expected = out + a @ b
            assert metasched.matmul(a, b, out=out, accumulate=True, db=db) is out
            np.testing.assert_array_equal(out, expected)
    with pytest.raises(InputError, match="out must have shape"):
        metasched.matmul(a, b, out=numbers(12, 10))


def test_tensors_from_many_threads_streams_and_graphs(target, db):
    # K is ragged, so the GPU kernel needs a workspace too.
    workload = Matmul(96, 72, 67, dtype="f16", layout="nt", epilogue="bias")
    tuned_without_a_race(workload, target, db)

    def whole(*shape):
        return torch.randint(-3, 4, shape, device=target.kind).half()

    weight, bias, inputs = whole(72, 67), whole(72), [whole(96, 67) for _ in range(16)]
    inputs.append(whole(96 * 67 + 1)[1:].view(96, 67))

    def layer(x):
        return metasched.matmul(x, weight.T, bias=bias, db=db)

    def expected(x):
        return (x.float() @ weight.float().T + bias).half()

    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(layer, inputs), map(expected, inputs)))
    assert torch.equal(layer(inputs[0]._neg_view()), expected(-inputs[0]))
    assert torch.equal(
        torch.compile(layer, fullgraph=True, backend="aot_eager")(inputs[0]), expected(inputs[0])
    )
    if target.kind == "cuda":
        x, graph = inputs[0].clone(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = layer(x * 2)
        x.copy_(inputs[1])
        graph.replay()
        assert torch.equal(y, expected(inputs[1] * 2))


def test_the_gradient_of_a_bias(db):
    operands = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 4), (4, 5), 5)
    ]
    with metasched.quiet():
        assert torch.autograd.gradcheck(lambda a, b, bias: metasched.matmul(a, b, bias=bias, db=db), operands)
        torch.library.opcheck(metasched.torch.matmul, (*operands[:2], db, False, operands[2]))
