"""A loaded kernel of either kind refuses what it cannot read, and tells autograd what it wrote."""

import functools

import numpy as np
import pytest
import torch
from oracle import build, kernel_of
from tir_functions import matmul
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import metasched
from metasched import InputError, Kernel, Matmul
from metasched.workload import as_workload

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@functools.cache
def loaded(kind, target):
    workload = Matmul(16, 16, 16) if kind == "matmul" else as_workload(matmul())
    artifact = build(workload, target, *metasched.sample(workload, target, 1))
    if kind == "matmul":
        return kernel_of(workload, target, artifact)
    return Kernel.from_artifact(workload, target, artifact)


@pytest.fixture(params=["matmul", "function"])
def kernel(request, target):
    return loaded(request.param, target)


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


UNREADABLE = [
    lambda x: x._neg_view(),
    lambda x: x.to_sparse(),
    lambda x: x.to_sparse_csr(),
    lambda x: torch.nested.nested_tensor(list(x)),
    lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    lambda x: torch._efficientzerotensor(x.shape, device=x.device),
    lambda x: TwoTensor(x, x),
    lambda x: FakeTensorMode().from_tensor(x),
    torch._to_functional_tensor,
    freed,
]


@pytest.mark.parametrize("place", range(3), ids=["a", "b", "out"])
def test_operands_without_plain_memory(place, kernel, target):
    def call(x, other):
        a, b, out = (
            other if each == place else x.clone() if torch.is_tensor(x) else x.copy() for each in range(3)
        )
        return kernel(a, b, out=out)

    x = torch.ones(16, 16, device=target.kind)
    assert torch.equal(call(x, torch.nn.Parameter(x.clone())), x @ x)
    for disguise in UNREADABLE:
        with pytest.raises(InputError, match="not a plain tensor"):
            call(x, disguise(x))
    with forward_ad.dual_level(), pytest.raises(InputError, match="not a plain tensor"):
        call(x, forward_ad.make_dual(x.clone(), x))
    with pytest.raises(InputError, match="MaskedArray"):
        call(np.ones((16, 16), np.float32), np.ma.ones((16, 16), np.float32))


def test_a_repeated_call_is_as_careful_as_the_first(kernel, target):
    a, b = (torch.randint(-3, 4, (16, 16), device=target.kind).float() for _ in range(2))
    shifted = torch.cat([a.flatten()[:1], a.flatten()])[1:].view(16, 16)
    for left, right in [(a, a), (a, b), (b, a), (a.T, b), (shifted, b)] * 2:
        assert torch.equal(kernel(left, right), left @ right)
    assert kernel._repeats((a, b), ()) is not None or kernel.workload.kind == "function"
    for disguise in UNREADABLE:
        with pytest.raises(InputError, match="not a plain tensor"):
            kernel(disguise(a), b)
    with forward_ad.dual_level(), pytest.raises(InputError, match="not a plain tensor"):
        kernel(forward_ad.make_dual(a.clone(), a), b)
    with pytest.raises(InputError, match="dtype"):
        kernel(a.int(), b)


def test_tracers_and_transforms(kernel, target):
    x = torch.ones(16, 16, device=target.kind)
    kernel(x, x.clone())

    def square(x):
        return kernel(x, x.clone())

    for attempt in (
        *([lambda: torch.jit.trace(square, x)] if hasattr(torch.jit, "trace") else []),
        lambda: make_fx(square)(x),
        lambda: torch.func.vmap(square)(x[None]),
        lambda: torch.func.jvp(square, (x,), (x,)),
        lambda: torch.func.grad(lambda s: (square(x) * s).sum())(x),
    ):
        with pytest.raises(InputError, match="cannot trace"):
            attempt()
    assert torch.equal(torch.compile(lambda x: square(x + 1) + 1, backend="aot_eager")(x), x * 65)


def test_autograd_learns_of_a_write(kernel, target):
    x, out, factor = (torch.ones(16, 16, device=target.kind) for _ in range(3))
    saved = out * factor.requires_grad_()
    kernel(x, x, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()
    with pytest.raises(InputError, match="autograd graph"):
        kernel(x, x, out=saved)
    with torch.inference_mode():
        inference = kernel(x, x, out=x.clone())
    with pytest.raises(InputError, match="inference mode"):
        kernel(x, x, out=inference)
