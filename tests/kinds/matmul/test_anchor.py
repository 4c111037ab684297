"""The checker's proof of batch invariance."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from drawing import draw_kernels
from oracle import build

import metasched
from metasched import Matmul, Status, Tuner
from metasched.measure.runner_client import RunnerClient

WORKLOAD = Matmul(8, 80, 1024, dtype="bf16", layout="nt", epilogue="bias", invariant=True)


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def here(request):
    return request.getfixturevalue(request.param)


def test_a_right_kernel_that_sums_in_another_order_loses(here):
    ordinary = replace(WORKLOAD, invariant=False)
    (candidate,) = draw_kernels("cpu_dot" if here.kind == "cpu" else "gemv", ordinary, here, 0, 1)
    artifact = build(ordinary, here, candidate)
    with closing(RunnerClient(here)) as runner:
        assert runner.screen(ordinary, artifact).status is Status.OK
        refused = runner.screen(WORKLOAD, artifact)
    assert refused.status is Status.WRONG_RESULT
    assert "sums in another order" in refused.error


@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_a_row_has_the_same_bits_in_every_bucket(here, layout, db):
    whole = replace(
        WORKLOAD, m=70, k=1001 if layout == "nn" else 1024, min_m=1 + (layout == "nn"), layout=layout
    )
    buckets = [replace(whole, m=16), replace(whole, min_m=17)] if layout == "nt" else [whole]
    with Tuner(here, db) as tuner:
        outcome = tuner.tune_many(buckets, strategy="replay-trace", trials=1 if here.kind == "cpu" else 6)
        assert not outcome.failures and not tuner.database.trials(status="failed")
    kernel, random = metasched.load(whole, here, db), np.random.default_rng(0)
    x, weight, bias = (
        (random.standard_normal(whole.operands[name].shape) * 30).astype(whole.in_type.numpy)
        for name in ("a", "b", "bias")
    )
    full = kernel(x, weight, bias=bias)
    assert kernel.record is not None
    for rows in (slice(69, 70), slice(3, 10), slice(20, 61))[whole.min_m - 1 :]:
        np.testing.assert_array_equal(kernel(x[rows], weight, bias=bias), full[rows])

    if layout == "nt":
        import torch

        a, w, shift = (
            torch.tensor(each.astype(np.float32), device=here.kind).bfloat16() for each in (x, weight, bias)
        )
        for rows in (slice(69, 70), slice(20, 61)):
            result = metasched.matmul(a[rows], w.T, bias=shift, db=db, invariant=True)
            np.testing.assert_array_equal(result.float().cpu(), full[rows].astype(np.float32))
        with pytest.raises(metasched.NotTunedError, match="--invariant"):
            metasched.matmul(a.repeat(2, 1), w.T, bias=shift, db=db, invariant=True)
        with pytest.raises(metasched.InputError, match="no gradient"):
            metasched.matmul(a.requires_grad_(), w.T, bias=shift, db=db, invariant=True)
