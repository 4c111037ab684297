"""`optimize` on transformers' own models. Where a test needs a winner, it plants the record and the times."""

import copy
import itertools
import logging
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import (
    BIASED,
    BIASED_QKV,
    CONV,
    FOR_INPUT,
    FOR_WEIGHT,
    GATE_UP,
    HALF,
    OF_LAYERS,
    PLAIN,
    QKV,
    WIDTH,
    bert,
    gpt2,
    hits,
    llama,
    planted,
    races_give,
    token_ids,
)
from torch import nn
from torch.testing import assert_close
from untimed import won_by_the_library

import metasched
from metasched import InputError
from metasched.torch import (
    TunedLinear,
    changes,
    optimize,
    plans,
    report,
    restore,
    tune_linear_layers,
    verdict,
)
from metasched.torch.launching import in_a_row
from metasched.torch.timing import Comparison, compare

GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
close = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def held(target, tmp_path_factory):
    return planted(tmp_path_factory, target, *OF_LAYERS)


def changed(model):
    return [name for name, each in model.named_modules() if type(each).__name__.startswith("Tuned")]


def test_a_real_search_and_real_races(target, db):
    model, x = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()).to(target.kind), torch.randn(8, WIDTH)
    expected = model(x := x.to(target.kind))
    assert optimize(model, x, db=db, trials=1) is model
    with metasched.Database(db) as database:
        baseline = database.best(BIASED.at(8), target).baseline
    assert baseline.name.startswith("PyTorch" if target.kind == "cpu" else "cuBLAS")
    outcome = report(model)
    (layer,) = outcome.layers
    assert outcome.speedup >= 1 and outcome.seconds_after > 0 and 0 < layer.share <= 1
    assert bool(changed(model)) == layer.changed == (layer.choices[0].reason is None)
    with torch.no_grad():
        assert_close(model(x), expected, **close)


@pytest.mark.parametrize("form", ["tensor", "tuple", "tokenizer's dict", "function", "function of the model"])
def test_forms_of_input(form, target, held):
    model, ids = llama(target.kind, layers=2), token_ids(2, 4, device=target.kind)
    expected = model(ids).logits
    inputs = {
        "tensor": ids,
        "tuple": (ids, torch.ones_like(ids)),
        "tokenizer's dict": transformers.BatchEncoding({"input_ids": ids, "attention_mask": ids > 0}),
        "function": lambda: model(ids),
        "function of the model": lambda model: model(ids).logits,
    }
    optimize(model, inputs[form], db=held, measure=False)
    with torch.no_grad(), hits() as ran:
        assert_close(model(ids).logits, expected, **close)
    assert ran == {QKV.at(8): 2, GATE_UP.at(8): 2, PLAIN.at(8): 5}


def test_a_cache_among_the_inputs_does_not_grow(target, held):
    model, ids = llama(target.kind), token_ids(1, 4, device=target.kind)
    with torch.no_grad():
        cache = model(ids).past_key_values
    optimize(
        model, {"input_ids": ids[:, :1], "past_key_values": cache}, tokens=[1, 4], db=held, measure=False
    )
    assert cache.get_seq_length() == 4 and len(changed(model)) == 8
    # It has not seen the model take the strided results of a joint launch of several rows.
    with torch.no_grad(), hits() as ran:
        model(ids), model(ids[:, :1])
    assert ran == {PLAIN.at(4): 8, QKV.at(1): 1, GATE_UP.at(1): 1, PLAIN.at(1): 3}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_generate(mode, target, held, monkeypatch):
    races_give(monkeypatch, changes, 1.5), races_give(monkeypatch, verdict, 1.25)
    model, ids = llama(target.kind), token_ids(1, 5, device=target.kind)
    expected = model.generate(ids, **GREEDY)
    with mode():
        optimize(model, lambda: model.generate(ids, **GREEDY), tokens=range(1, 17), db=held)
        with hits() as ran:
            assert torch.equal(model.generate(ids, **GREEDY), expected)
    assert (ran[QKV.at(1)], ran[QKV.at(5)]) == (3, 1)
    text = str(report(model))
    assert "8 of 8 layers" in text and "1.25x on the example" in text and "% of the time" in text
    assert "M=2..16, in one launch of q_proj+k_proj+v_proj: matmul_nt" in text


def test_conv1d_and_joint_biases(target, held):
    ids = token_ids(2, 4, device=target.kind)
    for model, wanted in [
        (gpt2(target.kind), {CONV.at(8): 3, PLAIN.at(8): 1}),
        (bert(target.kind), {BIASED_QKV.at(8): 1, BIASED.at(8): 3, BIASED.at(2): 1}),
    ]:
        expected = model(ids)[0]
        optimize(model, ids, db=held, measure=False)
        with torch.no_grad(), hits() as ran:
            assert_close(model(ids)[0], expected, **close)
        assert ran == wanted


def test_tune_linear_layers_takes_conv1d_and_a_dict(target, held):
    model, ids = gpt2(target.kind), token_ids(2, 4, device=target.kind)
    expected = model(ids).logits
    assert tune_linear_layers(model, {"input_ids": ids}, held, tokens=range(1, 17)).counts[CONV] == 3
    with torch.no_grad(), metasched.quiet(), hits() as ran:
        assert_close(model(ids).logits, expected, **close)
    assert ran[CONV.at(8)] == 3 and not changed(restore(model))


def test_autocast(target, held):
    model, x = nn.Linear(WIDTH, WIDTH).to(target.kind), torch.randn(8, WIDTH, device=target.kind)
    run = torch.autocast(target.kind, torch.bfloat16)(lambda: model(x))
    expected = run()
    optimize(model, run, db=held, measure=False)
    with torch.no_grad(), hits() as ran:
        assert_close(run(), expected, rtol=0.02, atol=0.02)
    assert ran == {HALF.at(8): 1}


@pytest.mark.parametrize("backward", [False, True])
def test_gradients(backward, target, held, monkeypatch):
    races_give(monkeypatch, changes, 1.5), races_give(monkeypatch, verdict, 1.5)
    model, ids = llama(target.kind).train(), token_ids(2, 4, device=target.kind)
    stock = copy.deepcopy(model)
    optimize(model, {"input_ids": ids, "labels": ids}, db=held, backward=backward)
    assert all(each.grad is None for each in model.parameters())
    with hits() as ran:
        for each in (model, stock):
            each(ids, labels=ids).loss.backward()
    assert ran == ({PLAIN.at(8): 8, FOR_INPUT.at(8): 8, FOR_WEIGHT: 8} if backward else {})
    assert_close(*([each.grad for each in one.parameters()] for one in (model, stock)), **close)


def test_without_inputs_it_applies_what_is_held(target, held):
    model, ids = llama(target.kind), token_ids(1, 20, device=target.kind)
    expected = model(ids).logits
    optimize(model, db=held, measure=False)
    with torch.no_grad():
        # The three layers of the MLP are as wide as Q, K and V: some calls must show that guess wrong.
        for _ in range(3):
            assert_close(model(ids[:, :1]).logits, expected[:, :1], **close)
        with hits() as ran:
            for length in (1, 4, 20):
                assert_close(model(ids[:, :length]).logits, expected[:, :length], **close)
    assert ran == {QKV.at(1): 1, PLAIN.at(1): 5, PLAIN.at(4): 8}
    assert report(model).speedup is None


def test_a_layer_that_gains_nothing_is_pytorchs_own(target, db, caplog):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 8)).to(target.kind)
    assert not changed(optimize(model, db=db)) and not metasched.Database.exists(db)
    assert "0 of 2 layers" in caplog.text
    won_by_the_library(BIASED.at(8), target, db)
    assert not changed(optimize(model, db=db))
    first, second = (each.choices[0].reason for each in report(model).layers)
    assert "PyTorch's own call won" in first and "does not hold it" in second


def test_pytorchs_kernel_serves_a_joint_launch_that_it_won(target, db):
    won_by_the_library(BIASED_QKV.at(8), target, db)
    metasched.bundle(file := f"{db}.zip", db=db)
    model, ids = bert(target.kind), token_ids(2, 4, device=target.kind)
    expected = model(ids)[0]
    optimize(model, ids, db=file, measure=False)
    assert len(changed(model)) == 3 and "query+key+value: PyTorch's kernel" in str(report(model))
    with torch.no_grad(), metasched.record() as counts:
        assert_close(model(ids)[0], expected, **close)
    assert counts == {BIASED_QKV.at(8): 1}


def test_rows_that_were_not_kept_never_reach_dispatch(target, held, monkeypatch):
    model = optimize(nn.Linear(WIDTH, WIDTH).to(target.kind), tokens=[8], db=held)
    monkeypatch.setattr(plans, "run_kernel", None)
    with torch.no_grad():
        model(torch.ones(9, WIDTH, device=target.kind))
        with pytest.raises(TypeError):
            model(torch.ones(8, WIDTH, device=target.kind))


def test_what_does_not_help_is_put_back(target, held, monkeypatch):
    model, ids = llama(target.kind), token_ids(2, 4, device=target.kind)
    races_give(monkeypatch, changes, 0.9)
    assert not changed(optimize(model, ids, db=held))
    assert "0.90x PyTorch in the layer" in str(report(model))

    races_give(monkeypatch, changes, 1.5), races_give(monkeypatch, verdict, 0.9)
    assert not changed(optimize(model, ids, tokens=range(1, 17), db=held))
    assert "the model ran at 0.90x" in str(report(model)) and report(model).speedup == 1

    # The joint launches gain least, and the model gains once they are gone.
    races_give(monkeypatch, changes, iter([2.0, 1.1, 1.1]).__next__)
    races_give(monkeypatch, verdict, iter([0.9, 1.2]).__next__)
    optimize(model, ids, db=held)
    with torch.no_grad(), hits() as ran:
        model(ids)
    assert ran == {PLAIN.at(8): 8} and report(model).speedup == 1.2


def test_a_spent_budget_allows_no_second_race(target, held, monkeypatch):
    races_give(monkeypatch, changes, 1.5), races_give(monkeypatch, verdict, iter([0.99, 1.2]).__next__)
    assert not changed(optimize(llama(target.kind), token_ids(2, 4, device=target.kind), db=held, time="1ms"))


def test_a_span_that_gains_at_one_end_is_cut(target, held, monkeypatch):
    races_give(monkeypatch, changes, iter([1.5, 0.5]).__next__), races_give(monkeypatch, verdict, 1.1)
    model = nn.Linear(WIDTH, WIDTH).to(target.kind)
    optimize(model, torch.ones(4, WIDTH, device=target.kind), tokens=range(4, 17), db=held)
    found = [(each.least, each.most, bool(each.kernel)) for each in report(model).layers[0].choices]
    assert found == [(4, 8, True), (9, 16, False)]


def test_wrong_outputs_are_put_back(target, held, monkeypatch):
    right = plans.run_kernel
    monkeypatch.setattr(plans, "run_kernel", lambda *given: right(*given) * 1.1)
    model, x = nn.Linear(WIDTH, WIDTH).to(target.kind), torch.randn(8, WIDTH, device=target.kind)
    for measure, reason in [(True, "its results differed"), (False, "the model's outputs differed")]:
        assert not changed(optimize(model, x, db=held, measure=measure))
        assert reason in str(report(model))


def test_the_race_finds_the_faster_side():
    assert compare(lambda: 3.0, lambda: 2.0, 0) == Comparison(3.0, 1.5, 1.5, 1.5)


def test_a_gain_that_may_be_noise_is_not_kept(target, held, monkeypatch):
    noisy = compare(lambda: 1.0, itertools.cycle([0.8, 1.3, 0.9, 1.2, 0.7]).__next__, 0)
    assert noisy.at_least < 1 < noisy.speedup and noisy.saved == 0
    model, x = nn.Linear(WIDTH, WIDTH).to(target.kind), torch.ones(8, WIDTH, device=target.kind)
    for doubtful, clear, reason in [(changes, verdict, "may be noise"), (verdict, changes, "as little as")]:
        races_give(monkeypatch, clear, 1.5)
        monkeypatch.setattr(doubtful, "compare", lambda *_: noisy)
        assert not changed(optimize(model, x, db=held)) and reason in str(report(model))


class Pair(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.first, self.second, self.then = (
            nn.Linear(WIDTH, WIDTH, False),
            nn.Linear(WIDTH, WIDTH, False),
            then,
        )

    def forward(self, x):
        return self.then(self, x.clone())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("observed", [False, True])
@pytest.mark.parametrize(
    "then",
    [
        lambda self, x: self.second(x.add_(self.first(x))),
        lambda self, x: self.second(self.first(x)),
        lambda self, x: self.first(x).view(-1) + self.second(x).view(-1),
    ],
    ids=["changed in between", "not shared", "needs contiguous rows"],
)
def test_layers_that_only_seem_to_share_an_input(then, observed, mode, target, held):
    model, x = Pair(then).to(target.kind), torch.randn(8, WIDTH, device=target.kind)
    stock = copy.deepcopy(model)
    with mode():
        optimize(model, x if observed else None, tokens=[1, 8], db=held, measure=False)
        assert len(changed(model)) == 2
        for rows in (8, *[1] * 5):
            assert_close(model(x[:rows]), stock(x[:rows]), **close)


def test_saving_copying_and_undoing(target, held, tmp_path, monkeypatch):
    from safetensors.torch import load_file, save_model

    model, ids = llama(target.kind), token_ids(2, 4, device=target.kind)
    expected, state, parameters = (
        model(ids).logits,
        copy.deepcopy(model.state_dict()),
        list(model.parameters()),
    )
    monkeypatch.chdir(Path(held).parent)
    optimize(model, ids, db=Path(held).name, measure=False)
    monkeypatch.chdir(tmp_path)
    metasched.refresh()
    attention = model.model.layers[0].self_attn
    assert in_a_row([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in parameters)
    assert_close(model.state_dict(), state, rtol=0, atol=0)

    model.save_pretrained("saved"), save_model(model, "whole.safetensors")
    assert_close(load_file("whole.safetensors", target.kind), dict(state), rtol=0, atol=0)
    assert_close(type(model).from_pretrained("saved").to(target.kind).state_dict(), state, rtol=0, atol=0)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with torch.no_grad(), hits() as ran:
            assert_close(other(ids).logits, expected, **close)
            other.model.layers[0].self_attn.v_proj.weight.zero_()
            assert not torch.allclose(other(ids).logits, expected, **close)
        assert ran[PLAIN.at(8)] >= 6 and report(other) == report(model)

    model.load_state_dict(doubled := {name: 2 * each for name, each in state.items()})
    (stock := llama(target.kind)).load_state_dict(doubled)
    with torch.no_grad():
        assert_close(model(ids).logits, stock(ids).logits, rtol=1e-3, atol=1e-3)
    assert restore(model) is model and not changed(model)
    assert b"metasched" not in pickle.dumps(model)
    with pytest.raises(InputError, match="no report"):
        report(model)


def test_peft(target, held):
    peft = pytest.importorskip("peft")
    ids, outputs = token_ids(2, 4, device=target.kind), []
    for model in (llama(target.kind), optimize(llama(target.kind), ids, db=held, measure=False)):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False))
        adapted(ids, labels=ids).loss.backward()
        gradients = [each.grad for each in adapted.parameters() if each.requires_grad]
        with torch.no_grad(), hits() as ran:
            outputs.append([gradients, adapted(ids).logits, adapted.merge_and_unload()(ids).logits])
    assert_close(*outputs, **close)
    assert ran[QKV.at(8)] == 2


def test_it_leaves_no_mark_and_says_what_it_skipped(target, held, caplog):
    class Own(nn.Linear):
        pass

    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(), Own(WIDTH, WIDTH))
    model[2].unused, model[2].convolution = nn.Linear(2, 2), nn.Conv2d(1, 1, 1)
    x = torch.randn(8, WIDTH, device=target.kind)
    model.to(target.kind)(x).sum().backward()
    before = copy.deepcopy([model.state_dict(), model[0].weight.grad, torch.get_rng_state()])
    with caplog.at_level(logging.WARNING, "metasched"):
        optimize(model, x, db=held, measure=False)
    assert_close([model.state_dict(), model[0].weight.grad, torch.get_rng_state()], before, rtol=0, atol=0)
    assert changed(model) == ["0"] and "3 skipped" in caplog.text
    assert report(model).skipped == {
        "2.convolution": "Conv2d is neither Linear nor Conv1D",
        "2.unused": "the example did not call it",
        "3": "Own is a subclass, which may compute something else",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": len}, "takes a torch.nn.Module"),
        ({"example_inputs": "some text"}, "a tensor, a tuple, a dict or a function"),
        ({"tokens": []}, "tokens is empty"),
        ({"tokens": range(8)}, "tokens"),
        ({"tokens": "1..16"}, "values or a range"),
        ({"time": "soon"}, "positive duration"),
        ({"example_inputs": None, "time": "1m"}, "nothing is tuned"),
        ({"db": 3}, "path or URL"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        optimize(**{"model": nn.Linear(2, 2), "example_inputs": torch.ones(2)} | arguments)


def test_a_failure_leaves_the_model_as_it_was(target, held):
    model = optimize(nn.Linear(WIDTH, WIDTH).to(target.kind), db=held)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        optimize(model, torch.ones(2, 3, device=target.kind), db=held)
    with torch.no_grad(), hits() as ran:
        model(torch.ones(8, WIDTH, device=target.kind))
    assert type(model) is TunedLinear and ran and not model._forward_pre_hooks
