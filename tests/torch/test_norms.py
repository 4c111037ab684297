"""`optimize` makes a module that spells out RMSNorm call PyTorch's one, where that changes only the time."""

import copy
import pickle

import pytest
import torch
import transformers
from compiling import close, compiled
from tiny_models import OF_LAYERS, WIDTH, llama, planted, races_give, token_ids
from torch import nn
from torch.testing import assert_close
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import metasched
from metasched.torch import changes, layer_tuning, norm_tuning, optimize, report, restore, verdict


@pytest.fixture(autouse=True)
def norms_win(norms_lose, monkeypatch):
    """On the CPU too, so that it is tested everywhere."""
    races_give(monkeypatch, norm_tuning, 1.25)
    monkeypatch.setattr(norm_tuning, "_DEVICES", ("cpu", "cuda"))


@pytest.fixture
def calls(monkeypatch):
    """Gains an entry for each call of PyTorch's norm."""
    found, real = [], torch.rms_norm
    monkeypatch.setattr(torch, "rms_norm", lambda *given: found.append(given) or real(*given))
    return found


def rows(dtype=torch.float32, device="cpu"):
    """The first is so small that epsilon decides its norm."""
    return (torch.randn(3, WIDTH) * torch.tensor([[1e-3], [1], [50]])).to(device, dtype)


def drawn(kind, dtype=torch.float32, device="cpu"):
    nn.init.normal_((norm := kind(WIDTH, 1e-4)).weight)
    return norm.to(device, dtype).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [LlamaRMSNorm, Olmo2RMSNorm, T5LayerNorm])
@torch.no_grad()
def test_a_norm_takes_one_call(kind, dtype, target, db, calls):
    norm, x = drawn(kind, dtype, target.kind), rows(dtype, target.kind)
    stock = copy.deepcopy(norm)
    assert report(optimize(norm, x, db=db)).norms == ("",)
    calls.clear()
    for norm.variance_epsilon in (1e-4, 0.5):
        stock.variance_epsilon = norm.variance_epsilon
        assert_close(norm(x), stock(x))
    assert len(calls) == 2 and isinstance(norm, kind) and type(norm).__name__ == kind.__name__


class Clamped(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x).clamp(-1e4, 1e4)


class ChangesItsInput(LlamaRMSNorm):
    def forward(self, x):
        y = super().forward(x)
        x.zero_()
        return y


class LooksAtValues(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) if x.isfinite().all() else x


@pytest.mark.parametrize("kind", [GemmaRMSNorm, Clamped, ChangesItsInput, LooksAtValues])
def test_what_does_more_is_left_alone(kind, db):
    norm = optimize(drawn(kind), rows(), db=db)
    assert type(norm) is kind and not report(norm).norms


def test_other_calls_run_the_modules_own_code(db, calls):
    norm = optimize(drawn(LlamaRMSNorm), x := rows(), db=db)
    calls.clear()
    norm(x).sum().backward()
    with torch.no_grad():
        norm(x[None]), norm(x.double()), norm(hidden_states=x)
        assert norm(x.T.contiguous().T).stride() == (1, 3)
        with torch.autocast("cpu"):
            norm(x)
        norm.train()(x)
    assert not calls and norm.weight.grad.any()


@torch.no_grad()
def test_copies_and_scripts(db, calls):
    model = optimize(nn.Sequential(drawn(LlamaRMSNorm)), x := rows(), db=db)
    expected = model(x)
    calls.clear()
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(x), expected)
    assert len(calls) == 2
    assert_close(torch.jit.script(model)(x), expected)
    assert type(restore(other)[0]) is LlamaRMSNorm
    assert vars(other[0]).keys() == vars(drawn(LlamaRMSNorm)).keys()


def test_a_model_keeps_them_only_if_it_gains(target, tmp_path_factory, tmp_path, monkeypatch):
    db, ids = planted(tmp_path_factory, target, *OF_LAYERS), token_ids(2, 4, device=target.kind)
    expected = (model := llama(target.kind))(ids).logits
    races_give(monkeypatch, changes, 1.5), races_give(monkeypatch, verdict, 1.2)
    found = report(optimize(model, ids, db=db))
    assert found.speedup == 1.25 * 1.2 and "3 norms take one call each" in str(found)
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        for each in (model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(target.kind)):
            assert_close(each(ids).logits, expected, **close)

    races_give(monkeypatch, norm_tuning, 0.99)
    for options in ({}, {"measure": False}):
        assert not report(optimize(model, ids, db=db, **options)).norms
        assert type(model.model.norm) is LlamaRMSNorm


def test_wrong_outputs_and_failures_put_them_back(db, monkeypatch):
    real, norm = torch.rms_norm, drawn(LlamaRMSNorm)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "rms_norm", lambda *given: 1.1 * real(*given))
        assert type(optimize(norm, rows(), db=db)) is LlamaRMSNorm
    monkeypatch.setattr(layer_tuning, "survey", None)
    with pytest.raises(TypeError):
        optimize(norm, rows(), db=db)
    assert type(norm) is LlamaRMSNorm


def test_the_backend_still_fuses_them(fresh_compiler, tmp_path_factory, cpu, graphs):
    db, ids = planted(tmp_path_factory, cpu, *OF_LAYERS), token_ids(2, 4)
    model = optimize(llama(use_cache=False), ids, db=db)
    with metasched.record() as seen:
        assert_close(compiled(model, db)(ids).logits, model(ids).logits, **close)
    assert report(model).norms and any(each.norm and each.gate for each in seen)
