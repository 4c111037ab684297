"""A layer that `optimize` has changed means what `nn.Linear` means, in every context of PyTorch."""

import functools

import pytest
import torch
from tiny_models import hits
from torch import nn
from torch_contexts import CONTEXTS
from untimed import tuned_without_a_race

import metasched
from metasched import Matmul
from metasched.torch import optimize

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

LAYER = Matmul(8, 16, 32, layout="nt", epilogue="bias")
# Here a layer of `optimize` leaves to PyTorch what `metasched.matmul` does not.
BY_PYTORCH = ("export", "compile")


def whole(*shape, device):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-2, 3, shape, generator=generator).float().to(device)


def stock(device):
    layer = nn.Linear(32, 16, device=device)
    layer.load_state_dict({"weight": whole(16, 32, device=device), "bias": whole(16, device=device)})
    return layer


@functools.cache
def bundle_for(target, folder):
    db = folder / f"contexts-{target.kind}.db"
    for workload in (LAYER, Matmul(8, 16, 32, dtype="bf16", layout="nt", epilogue="bias"), Matmul(8, 32, 16)):
        tuned_without_a_race(workload, target, db)
    metasched.bundle(file := db.with_suffix(".zip"), db=db)
    return file


def with_and_without_gradients(layer, x):
    with torch.no_grad():
        layer(x)
    return layer(x)


@pytest.mark.parametrize("name", CONTEXTS)
def test_every_context(name, target, tmp_path_factory):
    (run, grad, kernel), x = CONTEXTS[name], functools.partial(whole, 2, 4, 32, device=target.kind)
    ours, db = stock(target.kind), bundle_for(target, tmp_path_factory.getbasetemp())
    example = functools.partial(with_and_without_gradients, x=x())
    optimize(ours, example, db=db, backward=True, measure=False)
    assert type(ours) is not nn.Linear
    with torch.set_grad_enabled(grad):
        try:
            expected = run(stock(target.kind), x())
        except RuntimeError:
            with pytest.raises(RuntimeError):
                run(ours, x())
            return
        with hits() as ran:
            found = run(ours, x())
    if isinstance(expected, str):
        assert found == expected
    else:
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert ran or not kernel or any(word in name for word in BY_PYTORCH)
