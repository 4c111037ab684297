import pytest
import torch
import torch._inductor.compile_fx
from tiny_models import races_give
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config

import metasched
from metasched.torch import norm_tuning
from metasched.torch.inductor import choosing


@pytest.fixture(autouse=True)
def norms_lose(monkeypatch):
    """A real race would go either way on tiny models. test_norms.py gives it other outcomes."""
    races_give(monkeypatch, norm_tuning, 0.9)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    # Inductor pads a product if a timing of its own says so, which on a busy GPU changes graphs at random.
    with torch.no_grad(), config.patch(shape_padding=False):
        yield
    torch.compiler.reset()


@pytest.fixture
def fusions_gain(monkeypatch):
    """A fusion's made-up saving is the number of nodes that it replaces."""
    monkeypatch.setattr(choosing, "saving", lambda call, *_: len(call.nodes))
    metasched.refresh()


@pytest.fixture
def graphs(monkeypatch):
    """The graphs after our pass, which then run without Inductor's code."""
    found = []

    def only_our_pass(module, inputs, **_):
        torch._inductor.compile_fx.view_to_reshape(module)
        config.post_grad_custom_pre_pass(module.graph)
        module.recompile()
        found.append(module.graph)
        return make_boxed_func(module)

    def compile_with(module, inputs, options):
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return torch._inductor.compile_fx.compile_fx(module, inputs, only_our_pass, options)

    monkeypatch.setattr(torch._inductor, "compile", compile_with)
    return found
