"""TIR functions from `tune` to a call, against NumPy."""

import numpy as np
import pytest
import tir_functions as tir
import torch

import metasched
from metasched import InputError, Kernel, NotTunedError, Status, Tuner
from metasched.compiler.builder import Builder
from metasched.spaces.base import trace_as_python
from metasched.workload import as_workload

random = np.random.default_rng(0)


def floats(*shape):
    return random.standard_normal(shape, np.float32)


def convolved(x, w):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0)] * 2 + [(1, 1)] * 2), (3, 3), (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, w)


def scattered(rows, at):
    out = np.zeros((10, 16), np.int16)
    out[at] = rows
    return out


EXAMPLES = {
    "reduction": (tir.row_sum(), [floats(24, 96)], lambda x: x.sum(1)),
    "embedding": (tir.embedding, [floats(50, 32), random.integers(0, 50, 20)], lambda table, ids: table[ids]),
    "select": (tir.select(), [floats(9, 33) > 0, floats(9, 33), floats(9, 33)], np.where),
    "convolution": (tir.convolution(), [floats(1, 4, 8, 8), floats(8, 4, 3, 3)], convolved),
    "two outputs with NaN": (tir.log_and_root(), [floats(7, 40)], lambda x: (np.log(x), np.sqrt(x))),
    "in place": (tir.axpy, [2.5, floats(300), floats(300)], lambda scale, x, y: y + scale * x),
    "scatter": (tir.scatter, [floats(6, 16).astype(np.int16), np.int32([9, 0, 3, 4, 7, 1])], scattered),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def tuner(request, tmp_path_factory):
    with Tuner(request.getfixturevalue(request.param), tmp_path_factory.mktemp("db") / "tuning.db") as tuner:
        yield tuner


def built(function, target):
    """Its first candidate as a kernel, with nothing measured."""
    workload = as_workload(function)
    (candidate,) = metasched.sample(function, target, 1, strategy="replay-trace")
    return Kernel.from_artifact(
        workload, target, Builder().build(workload, target, "rules", candidate.decisions), None
    )


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_function_is_tuned_stored_and_called(tuner, name):
    function, inputs, formula = EXAMPLES[name]
    result = tuner.tune(function, "replay-trace", trials=2)
    trials = tuner.database.trials(result.workload)
    assert [(trial.status, trial.error) for trial in trials] == [(Status.OK, None)] * result.trials
    assert result.best.space == "rules" and not result.best.provisional
    assert "sch.enter_postproc()" in trace_as_python(result.workload, result.best.trace)

    artifact = Builder().build(result.workload, tuner.target, result.best.space, result.best.decisions)
    kernel = Kernel.from_artifact(result.workload, tuner.target, artifact, result.best)
    with np.errstate(invalid="ignore"):
        expected = formula(*inputs)
    np.testing.assert_allclose(kernel(*map(_own_copy, inputs)), expected, rtol=1e-4, atol=1e-4)


def _own_copy(value):
    return value.copy() if isinstance(value, np.ndarray) else value


def test_a_search_resumes_and_its_best_kernel_loads(tuner):
    function, x = tir.row_sum(16, 60), floats(16, 60)
    with pytest.raises(NotTunedError, match="x0_red"):
        metasched.load(function, tuner.target, tuner.database)
    counts = [tuner.tune(function, "replay-trace", trials).new_trials for trials in (1, 3, 3)]
    assert counts == [1, 2, 0]
    # An equal function that was made afresh finds the records.
    kernel = metasched.load(tir.row_sum(16, 60), tuner.target, tuner.database, vendor=False)
    assert kernel.record == tuner.database.best(as_workload(function), tuner.target)
    np.testing.assert_allclose(kernel(x), x.sum(1), atol=1e-4)


def test_operands_are_taken_as_they_lie(target):
    kernel, x = built(tir.softmax(), target), floats(12, 64)
    expected = kernel(x)
    np.testing.assert_allclose(expected, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    unaligned = np.empty(12 * 64 * 4 + 1, np.uint8)[1:].view(np.float32).reshape(12, 64)
    unaligned[...] = x
    wide = np.zeros((12, 128), np.float32)
    assert kernel(np.asfortranarray(x), out=wide[:, ::2]).base is wide
    destination, both = np.empty_like(x), x.copy()
    assert kernel(unaligned, destination) is destination
    assert kernel(both, out=both) is both
    for found in (wide[:, ::2], destination, both):
        np.testing.assert_array_equal(found, expected)
    assert not wide[:, 1::2].any()


def test_torch_tensors_stay_on_their_device(target):
    device = target.kind
    x, y = torch.randn(12, 64, device=device), torch.ones(301, device=device)
    torch.testing.assert_close(built(tir.softmax(), target)(x), x.softmax(1))
    built(tir.axpy, target)(3, torch.ones(300, device=device), y[1:])
    assert y.tolist() == [1] + [4] * 300


def test_wrong_operands_are_refused(cpu):
    lookup, axpy = built(tir.embedding, cpu), built(tir.axpy, cpu)
    table, ids, x = floats(50, 32), np.arange(20), floats(300)
    for call, message in [
        (
            lambda: lookup(table),
            r"takes \(table, ids\), and then or as out= \(out\); it was given 1 argument",
        ),
        (lambda: lookup(table, ids, out=(table, table)), "and 2 in out="),
        (lambda: lookup(table, ids.astype(np.int32)), "ids has dtype int32, and this kernel takes int64"),
        (lambda: lookup(table.T, ids), r"table has shape \(32, 50\)"),
        (lambda: lookup(table, list(ids)), "ids is a list"),
        (lambda: lookup(table, ids + 31), "ids holds the index 50, and this kernel takes 0 to 49"),
        (lambda: lookup(table, ids - 1), "ids holds the index -1"),
        (lambda: axpy("2", x, x.copy()), "scale must be a number"),
        (lambda: axpy(2, x, np.broadcast_to(x, 300)), "y is read-only"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    np.testing.assert_array_equal(lookup(table, ids + 30), table[30:])


def test_evolution_tunes_a_function_against_its_unscheduled_form(tuner):
    function = tir.matmul(32)
    result = tuner.tune(function, "evolutionary", trials=6, trials_per_iter=2)
    assert (result.trials, result.best.strategy, result.baseline.name) == (6, "evolutionary", "unscheduled")
    a = floats(32, 32)
    np.testing.assert_allclose(metasched.load(function, tuner.target, tuner.database)(a, a), a @ a, atol=1e-4)
