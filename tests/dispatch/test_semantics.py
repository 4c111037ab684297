"""`metasched.matmul` and `TunedLinear` mean what the library's own calls mean, in every context."""

import functools
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn
from torch_contexts import CONTEXTS, Tagged, TwoTensor, compiled
from untimed import counted_launches, tuned_without_a_race, won_by_the_library

import metasched
from metasched import Matmul
from metasched.torch import TunedLinear

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::PendingDeprecationWarning"
)

LAYER = functools.partial(Matmul, 8, 16, 32, layout="nt", epilogue="bias")
WORKLOADS = [
    LAYER(),
    LAYER(dtype="bf16"),
    LAYER(epilogue=()),
    LAYER(epilogue=(), accumulate=True),
    Matmul(8, 32, 16),  # the gradient of the input
]


@pytest.fixture(scope="module")
def launches(gpu):
    with counted_launches(gpu) as names:
        yield names


@pytest.fixture(scope="module")
def databases(tmp_path_factory, launches):
    @functools.cache
    def database(target, tuned):
        db = str(tmp_path_factory.mktemp("semantics") / "tuning.db")
        for workload in WORKLOADS if tuned else ():
            tuned_without_a_race(workload, target, db)
        return db

    return database


@pytest.fixture(params=[False, True], ids=["untuned", "tuned"])
def tuned(request):
    return request.param


@pytest.fixture
def db(databases, target, tuned):
    return databases(target, tuned)


def whole(*shape, device="cpu"):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-2, 3, shape, generator=generator).float().to(device)


class ByMatmul(nn.Linear):
    def forward(self, x):
        return metasched.matmul(x, self.weight.t(), bias=self.bias, db=self.db)


class ByOperator(nn.Linear):
    def forward(self, x):
        return torch.ops.metasched.matmul(x, self.weight.t(), self.db, False, self.bias)


def layer_of(kind, db, device):
    layer = kind(32, 16)
    layer.db = db
    layer.weight, layer.bias = (
        nn.Parameter(whole(16, 32, device=device)),
        nn.Parameter(whole(16, device=device)),
    )
    return layer


def outcome(name, kind, db, device):
    run, grad, _ = CONTEXTS[name]
    with torch.set_grad_enabled(grad):
        return run(layer_of(kind, db, device), whole(2, 4, 32, device=device))


def assert_same(found, expected):
    if isinstance(expected, str):
        assert found == expected
    else:
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


# Rows in which PyTorch itself raises. Whether it does in the second group depends on its release.
REFUSED = {"mixed dtypes", "a wrong shape", "quantized"}
MAY_BE_REFUSED = {"named"}
# The operator is what a mode sees when it is called by name, and its arguments are those of a matmul.
NOT_FOR = {
    ByOperator: {"a function mode", "a dispatch mode", "named", "nested"},
    ByMatmul: {"nested"},  # torch.matmul refuses them, and only torch.nn.functional.linear takes them
}
TABLE = [
    pytest.param(kind, name, id=f"{kind.__name__}-{name}")
    for name in CONTEXTS
    for kind in (TunedLinear, ByMatmul, ByOperator)
    if name not in NOT_FOR.get(kind, ())
]


@functools.cache
def by_pytorch(name, device):
    try:
        return outcome(name, nn.Linear, None, device)
    except RuntimeError as error:
        if name not in REFUSED | MAY_BE_REFUSED:
            raise
        return error.with_traceback(None)


@pytest.mark.parametrize(("kind", "name"), TABLE)
def test_every_context(kind, name, target, tuned, db, launches):
    expected, device = by_pytorch(name, target.kind), target.kind
    # A plain call comes first, so that the quick way to the kernel is open.
    launches.clear()
    assert_same(outcome("no_grad", kind, db, device), by_pytorch("no_grad", device))
    assert len(launches) == tuned

    launches.clear()
    if name in REFUSED or isinstance(expected, RuntimeError):
        assert isinstance(expected, RuntimeError)
        with pytest.raises(RuntimeError):
            outcome(name, kind, db, device)
        return
    assert_same(outcome(name, kind, db, device), expected)
    if CONTEXTS[name][2]:
        assert bool(launches) == tuned


@pytest.mark.parametrize("accumulate", [False, True])
def test_out(accumulate, target, tuned, db, launches):
    a, b, start = whole(8, 32, device=target.kind), whole(16, 32, device=target.kind).T, 3.0
    expected, new = a @ b + start * accumulate, functools.partial(torch.full, (8, 16), device=target.kind)
    into = functools.partial(metasched.matmul, a, b, accumulate=accumulate, db=db)

    out, factor = new(start), new(1.0, requires_grad=True)
    loss = (out * factor).sum()
    launches.clear()
    assert into(out=out) is out
    assert torch.equal(out, expected)
    assert len(launches) == tuned
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    for out in (new(-start)._neg_view(), new(start).as_subclass(Tagged), new(start).T.contiguous().T):
        into(out=out)
        assert torch.equal(out, expected)
    with torch.autocast(target.kind, torch.bfloat16):
        assert_same(into(out=new(start)), expected)
    assert_same(compiled(lambda out: into(out=out))(new(start)), expected)
    with torch.inference_mode():
        inference = new(start)
        assert torch.equal(into(out=inference), expected)
    for refused in (inference, factor, new(start)[:1].expand(8, 16)):
        with pytest.raises(RuntimeError):
            into(out=refused)
    if accumulate:
        assert torch.equal(into(out=TwoTensor(new(start), new(start))).b, expected)
    else:
        assert torch.equal(into(out=a.new_empty(0)), expected)


@contextmanager
def setting(owner, name, value):
    """PyTorch keeps the old and the new settings apart, so both are put back."""
    backends = torch.backends
    new = {each: each.fp32_precision for each in (backends, backends.cuda.matmul, backends.mkldnn.matmul)}
    try:
        for each in new:
            each.fp32_precision = "none"  # only then does a backend follow the general setting
        setattr(owner, name, value) if owner else torch.set_float32_matmul_precision(value)
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        for each, precision in new.items():
            each.fp32_precision = precision


@pytest.mark.parametrize(
    ("owner", "name", "value", "devices"),
    [
        (None, None, "highest", ()),
        (None, None, "high", ("cpu", "cuda")),
        (None, None, "medium", ("cpu", "cuda")),
        (torch.backends.cuda.matmul, "allow_tf32", True, ("cuda",)),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32", ("cuda",)),
        (torch.backends.mkldnn.matmul, "fp32_precision", "bf16", ("cpu",)),
        (torch.backends, "fp32_precision", "tf32", ("cpu", "cuda")),
    ],
    ids=["highest", "high", "medium", "allow_tf32", "cuda tf32", "mkldnn bf16", "tf32 everywhere"],
)
def test_reduced_precision(owner, name, value, devices, target, tuned, db, launches):
    layer, x = layer_of(TunedLinear, db, target.kind), whole(8, 32, device=target.kind)
    reduced = target.kind in devices
    with torch.no_grad():
        expected = layer(x)
        launches.clear()
        with setting(owner, name, value):
            assert torch.equal(layer(x), expected)
            assert len(launches) == (tuned and not reduced)
            with metasched.record() as counts:
                layer(x)
    assert list(counts) == ([LAYER()] if not reduced else [LAYER(precision="tf32")] * (target.kind == "cuda"))


def test_the_librarys_default_call_is_made_by_the_arrays_own_library(target, tmp_path, caplog):
    won_by_the_library(Matmul(8, 16, 32), target, db := tmp_path / "tuning.db")
    a, b = whole(8, 32, device=target.kind), whole(32, 16, device=target.kind)
    for _ in range(2):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            c = metasched.matmul(a, b, db=db)
        assert torch.equal(c, a @ b)
        assert "aten::mm" in {event.name for event in profile.events()}
    assert "not tuned" not in caplog.text


def on_plain_arrays(ufunc, inputs, out=(None,)):
    return ufunc(*map(np.asarray, inputs), out=None if out[0] is None else np.asarray(out[0]))


class Metres(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return on_plain_arrays(ufunc, inputs, **options) * 100


class Labelled(np.ndarray):
    pass


class Duck:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return Duck(on_plain_arrays(ufunc, inputs, **options))


def masked(array):
    return np.ma.masked_array(array, np.zeros(array.shape, bool) | (array == 2))


@pytest.mark.parametrize("place", ["a", "b", "bias", "out"])
@pytest.mark.parametrize(
    "disguise",
    [masked, np.asmatrix, lambda x: x.view(Metres), lambda x: x.view(Labelled), Duck],
    ids=["masked", "matrix", "units", "subclass", "duck"],
)
def test_numpy_subclasses(disguise, place, cpu, tuned, databases, launches):
    db = databases(cpu, tuned)
    plain = {"a": whole(8, 32).numpy(), "b": whole(16, 32).numpy().T, "bias": whole(16).numpy()}
    launches.clear()
    np.testing.assert_array_equal(metasched.matmul(**plain, db=db), plain["a"] @ plain["b"] + plain["bias"])
    assert len(launches) == tuned

    def by_numpy(a, b, bias=None, out=None):
        return np.matmul(a, b, out=out) if bias is None else np.add(np.matmul(a, b), bias)

    # NumPy combines the masks of the operands element by element, which needs square ones.
    square = {"a": whole(16, 16).numpy(), "b": whole(16, 16).numpy().T}
    given = (square if disguise is masked else {"a": plain["a"], "b": plain["b"]}) | {
        "bias": {"bias": plain["bias"]},
        "out": {"out": np.zeros((16 if disguise is masked else 8, 16), np.float32)},
    }.get(place, {})
    expected = by_numpy(**given | {place: disguise(given[place].copy())})
    found = metasched.matmul(**given | {place: disguise(given[place].copy())}, db=db)
    assert type(found) is type(expected)
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected), strict=True)
    np.testing.assert_array_equal(np.ma.getmask(found), np.ma.getmask(expected))


def test_layers_that_only_pytorch_can_run(target, db):
    layer, x = layer_of(TunedLinear, db, target.kind).requires_grad_(False), whole(8, 32, device=target.kind)
    layer.bias.data = layer.bias[:1]  # it broadcasts
    assert_same(layer(x), nn.Linear.forward(layer, x))
    layer.bias, layer.weight.data, x = None, layer.weight.cpu().char() * 50, x.cpu().char()  # it overflows
    assert_same(layer(x), nn.Linear.forward(layer, x))


def test_mapped_files_are_plain_arrays(cpu, databases, launches, tmp_path):
    a, out = (np.memmap(tmp_path / str(n), np.float32, "w+", shape=(8, n)) for n in (32, 16))
    a[...], b = whole(8, 32).numpy(), whole(16, 32).numpy().T
    launches.clear()
    assert metasched.matmul(a, b, out=out, db=databases(cpu, True)) is out
    np.testing.assert_array_equal(out, a @ b)
    assert len(launches) == 1


def test_a_repeated_miss_skips_the_checks_and_still_warns_after_quiet(tmp_path, caplog, monkeypatch):
    a, db = whole(3, 19), tmp_path / "tuning.db"
    with metasched.quiet():
        metasched.matmul(a, a.T, db=db)
    assert not caplog.messages
    metasched.matmul(a, a.T, db=db)
    assert len(caplog.messages) == 1
    monkeypatch.setattr("metasched.dispatch.product.check_operands", None)
    assert_same(metasched.matmul(a, a.T, db=db), a @ a.T)
