"""`experts_implementation="metasched"`, against transformers' own experts."""

import copy
import logging
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from tiny_models import WIDTH, token_ids
from untimed import tuned_without_a_race, won_by_the_library

import metasched
import metasched.torch
from metasched import Experts, Kernel
from metasched.torch import experts

LAYER = Experts(range(1, 13), WIDTH, 16, 4, 2)
GPT_OSS = replace(LAYER, activation="gpt-oss", layout="nn", interleaved=True, bias=True)
HALF = replace(LAYER, dtype="bf16", routing="skew:1")
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {"n_routed_experts": 4, "moe_intermediate_size": 16, "first_k_dense_replace": 0}
    | {"n_group": 1, "topk_group": 1, "q_lora_rank": 8, "kv_lora_rank": 8},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
}


def tiny(family, implementation="metasched", **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 2, "num_experts_per_tok": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": WIDTH}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **FAMILIES[family], **options)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for name, parameter in model.named_parameters():
        if ".experts." in name or "router" in name or ".gate." in name:
            torch.nn.init.normal_(parameter)  # so that the experts matter, and gates reach their clamp
    return model.eval()


@pytest.fixture(scope="module")
def bundle(cpu, tmp_path_factory):
    db = tmp_path_factory.mktemp("experts") / "tuning.db"
    for workload in (LAYER, GPT_OSS, HALF):
        tuned_without_a_race(workload, cpu, db)
    metasched.bundle(db.with_suffix(".zip"), db=db)
    return db.with_suffix(".zip")


@pytest.fixture
def ran(bundle, monkeypatch):
    """The workloads whose kernels are called."""
    called, call = [], Kernel.__call__
    monkeypatch.setattr(
        Kernel, "__call__", lambda self, *a, **k: called.append(self.workload) or call(self, *a, **k)
    )
    monkeypatch.setenv("METASCHED_DB", str(bundle))
    monkeypatch.setattr(experts, "_warned", set())
    metasched.refresh()
    yield called
    metasched.refresh()


def warnings(caplog):
    return [
        each.message
        for each in caplog.records
        if each.name == "metasched" and each.levelno >= logging.WARNING
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_models_agree_with_their_own_experts(family, ran, caplog):
    ours, theirs, ids = tiny(family), tiny(family, "eager"), token_ids(2, 5)
    with torch.no_grad():
        torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, atol=1e-5, rtol=1e-4)
        assert ran == [GPT_OSS if family == "gpt_oss" else LAYER] * 2
        generated = [each.generate(ids[:1], max_new_tokens=3, min_new_tokens=3) for each in (ours, theirs)]
    assert torch.equal(*generated) and len(ran) == 8 and not warnings(caplog)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])  # whose routers give bfloat16 and float32
def test_bfloat16_with_a_kernel_that_was_timed_on_a_skew(family, ran):
    ours, theirs = (tiny(family, name).bfloat16().model.layers[0].mlp for name in ("metasched", "eager"))
    x = torch.randn(1, 7, WIDTH).bfloat16()
    with torch.inference_mode():
        assert (ours(x) - theirs(x)).float().norm() < 0.02 * theirs(x).float().norm()
    assert ran == [HALF]


@pytest.mark.parametrize(
    ("options", "tokens", "gradients", "message"),
    [
        ({}, 13, False, "is not tuned, so transformers' own experts run it; run metasched.tune("),
        ({"hidden_act": "gelu"}, 4, False, "gelu is not tuned"),
        ({"hidden_act": "gelu_pytorch_tanh"}, 4, False, "gelu_tanh is not tuned"),
        ({"hidden_act": "relu"}, 4, False, "no kernel has these experts' gate"),
        ({}, 4, True, "no gradients"),
    ],
)
def test_what_no_kernel_serves_falls_back_with_one_warning(options, tokens, gradients, message, ran, caplog):
    models = tiny("qwen3_moe", **options), tiny("qwen3_moe", "eager", **options)
    with torch.set_grad_enabled(gradients):
        results = [each(token_ids(1, tokens)).logits for each in models]
    if gradients:
        weights = (each.model.layers[0].mlp.experts.down_proj for each in models)
        results = [
            torch.autograd.grad(y.square().sum(), weight) for y, weight in zip(results, weights, strict=True)
        ]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    (warning,) = warnings(caplog)
    assert message in warning and not ran


@pytest.mark.gpu
def test_a_gpu_falls_back_with_one_warning(ran, caplog):
    ours, theirs, ids = (
        tiny("mixtral").cuda(),
        tiny("mixtral", "eager").cuda(),
        token_ids(1, 4, device="cuda"),
    )
    with torch.no_grad():
        torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, atol=1e-3, rtol=1e-3)
    (warning,) = warnings(caplog)
    assert "no kernels for experts on cuda yet" in warning and not ran


def test_a_compiled_model_keeps_one_graph(ran):
    ours, theirs = (
        tiny("mixtral", name).bfloat16().model.layers[0].mlp for name in ("metasched", "grouped_mm")
    )
    x = torch.randn(1, 4, WIDTH).bfloat16()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(ours, backend="eager", fullgraph=True)(x), theirs(x))
    assert not ran


def test_optimize_puts_back_experts_that_change_the_outputs(ran, bundle, monkeypatch):
    monkeypatch.setattr(Kernel, "__call__", lambda self, x, *others: x)
    block = tiny("mixtral", "eager").model.layers[0].mlp
    metasched.torch.optimize(block, torch.randn(1, 4, WIDTH), db=bundle, measure=False)
    assert "outputs differed" in metasched.torch.report(block).layers[0].choices[0].reason
    assert block.experts.config._experts_implementation == "eager"


def test_where_the_library_won_it_runs(ran, cpu, db, monkeypatch, caplog):
    won_by_the_library(LAYER, cpu, db)
    monkeypatch.setenv("METASCHED_DB", db)
    with torch.no_grad():
        tiny("mixtral")(token_ids(1, 4))
    assert not ran and not warnings(caplog)


def test_optimize_uses_the_kernels_and_restore_undoes_it(ran, bundle, monkeypatch):
    monkeypatch.delenv("METASCHED_DB")
    model, ids = tiny("gpt_oss", "eager"), token_ids(1, 6)
    before = copy.deepcopy(model)
    report = metasched.torch.report(metasched.torch.optimize(model, ids, db=bundle, measure=False))
    assert [each.name for each in report.layers if each.changed] == [
        f"model.layers.{n}.mlp.experts" for n in (0, 1)
    ]
    assert report.difference < 1e-4
    with torch.no_grad():
        for tokens, kernels in ((ids, 2), (token_ids(1, 20), 0)):
            ran.clear()
            torch.testing.assert_close(copy.deepcopy(model)(tokens).logits, before(tokens).logits)
            assert len(ran) == kernels
        assert torch.equal(metasched.torch.restore(model)(ids).logits, before(ids).logits) and not ran
    assert model.config._experts_implementation == "eager"


def test_optimize_tunes_the_experts(db, cpu):
    block = tiny("mixtral", "eager").model.layers[0].mlp
    report = metasched.torch.report(
        metasched.torch.optimize(block, torch.randn(1, 1, WIDTH), db=db, trials=1)
    )
    with metasched.Database(db) as database:
        assert database.best(LAYER.at(1), cpu).baseline.name == "PyTorch"
    ((choice,),) = (each.choices for each in report.layers)
    assert choice.what == "experts" and bool(choice.kernel) == (
        block.experts.config._experts_implementation != "eager"
    )


def test_it_is_registered_when_transformers_is_imported_later():
    script = (
        "import sys, metasched.torch; assert 'transformers' not in sys.modules\n"
        "from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as known; known['metasched']"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
