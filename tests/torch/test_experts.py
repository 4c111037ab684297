"""`experts_implementation="metasched"`, against transformers' own experts."""

import copy
import logging
import subprocess
import sys
from dataclasses import replace
from importlib import import_module

import pytest
import torch
import transformers
from tiny_experts import FAMILIES, tiny
from tiny_models import WIDTH, token_ids
from untimed import tuned_without_a_race, won_by_the_library

import metasched
import metasched.torch
from metasched import Experts, GroupedMatmul, Kernel
from metasched.torch import expert_tuning
from metasched.torch.inductor import experts as compiled_experts
from metasched.torch.timing import Comparison

LAYER = Experts(range(1, 13), WIDTH, 16, 4, 2)
GPT_OSS = replace(LAYER, activation="gpt-oss", layout="nn", interleaved=True, bias=True)
CLAMPED = {
    "deepseek_v4.DeepseekV4": replace(LAYER, activation="clamped_silu(1,10,0)"),
    "minimax_m3_vl.MiniMaxM3VL": replace(LAYER, activation="gpt-oss"),
}
HALF = replace(LAYER, dtype="bf16", routing="skew:1")
PRODUCT = GroupedMatmul(range(1, 13), 16, 8, 3, "bf16")


@pytest.fixture(scope="module")
def bundle(cpu, tmp_path_factory):
    db = tmp_path_factory.mktemp("experts") / "tuning.db"
    for workload in (LAYER, GPT_OSS, *CLAMPED.values(), HALF, PRODUCT, *metasched.backward(PRODUCT)):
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


@pytest.mark.parametrize("name", CLAMPED)
def test_other_models_clamp_their_gates_in_their_own_ways(name, ran, compiling):
    family, prefix = name.split(".")
    config = transformers.AutoConfig.for_model(family).get_text_config()
    config.update({"hidden_size": WIDTH, "intermediate_size": 16, "num_local_experts": 4})
    layer = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), f"{prefix}Experts")(
        config
    )
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    inputs = 3 * torch.randn(6, WIDTH), torch.rand(6, 4).topk(2).indices, torch.rand(6, 2)
    config._experts_implementation_internal = "eager"
    expected = layer(*inputs)
    config._experts_implementation_internal = "metasched"
    for each in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        assert error(each(*inputs), expected) < 1e-5
    assert ran == [CLAMPED[name]] * 2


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
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gpu_runs_the_kernels_in_a_graph_on_changing_routings(family, gpu, db, monkeypatch, caplog):
    tuned_without_a_race(replace(GPT_OSS if family == "gpt_oss" else LAYER, dtype="bf16"), gpu, db)
    monkeypatch.setenv("METASCHED_DB", db)
    metasched.refresh()
    ours, theirs = (
        tiny(family, name).cuda().bfloat16().model.layers[0].mlp for name in ("metasched", "eager")
    )
    x = torch.zeros(1, 7, WIDTH, device="cuda", dtype=torch.bfloat16)
    with torch.no_grad():
        theirs(x)  # cuBLAS cannot start inside a capture, and our kernel must
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = first(ours(x))
        for _ in range(2):
            x.normal_()
            graph.replay()
            assert error(y, first(theirs(x))) < 0.02
    assert not warnings(caplog)


def first(result):
    return result[0] if isinstance(result, tuple) else result


def error(found, expected):
    return float((found - expected).float().norm() / expected.float().norm())


@pytest.fixture
def compiling(ran):
    torch.compiler.reset()
    with torch.no_grad():
        yield
    torch.compiler.reset()


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_model_keeps_one_graph_and_runs_what_is_tuned(dynamic, ran, compiling):
    ours, theirs = (tiny("gpt_oss", name).model.layers[0].mlp for name in ("metasched", "eager"))
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for tokens, kernels in ((4, 1), (12, 1), (13, 0)):
        ran.clear()
        x = torch.randn(1, tokens, WIDTH)
        assert error(compiled(x)[0], theirs(x)[0]) < 1e-5 and len(ran) == kernels
    ours.experts.limit = theirs.experts.limit = 1.0  # which no kernel is tuned for
    assert error(compiled(x[:, :12])[0], theirs(x[:, :12])[0]) < 1e-5 and not ran


@pytest.mark.parametrize(
    ("family", "implementation"), [("qwen3_moe", "grouped_mm"), ("gpt_oss", "batched_mm")]
)
def test_the_backend_replaces_transformers_experts(
    family, implementation, ran, bundle, compiling, graphs, monkeypatch
):
    monkeypatch.delenv("METASCHED_DB")
    blocks = [each.mlp for each in tiny(family, implementation).model.layers]

    def both(x):
        return first(blocks[1](first(blocks[0](x)) / 100))

    compiled = torch.compile(both, backend="metasched", options={"db": bundle}, fullgraph=True)
    for tokens, kernels in ((4, 2), (5, 2), (13, 0)):
        ran.clear()
        x = torch.randn(1, tokens, WIDTH)
        assert error(compiled(x), both(x)) < 1e-5 and len(ran) == kernels
    assert not {"bmm", "sort"} & {getattr(each.target, "_opname", None) for each in graphs[0].nodes}
    blocks[0].experts.register_forward_hook(lambda module, inputs, y: 2 * y)
    torch.compiler.reset()
    assert error(compiled(x[:, :4]), both(x[:, :4])) < 1e-5 and len(ran) == 1


def test_experts_without_a_gate_stay_as_they_are(ran, bundle, compiling, graphs):
    sizes = {"moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16, "n_routed_experts": 4}
    config = transformers.NemotronHConfig(hidden_size=WIDTH, experts_implementation="batched_mm", **sizes)
    block, x = (
        transformers.models.nemotron_h.modeling_nemotron_h.NemotronHMoE(config),
        torch.randn(1, 4, WIDTH),
    )
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter)
    expected = block(x)
    assert error(torch.compile(block, backend="metasched", fullgraph=True)(x), expected) < 1e-5
    report = metasched.torch.report(metasched.torch.optimize(block, x, db=bundle, measure=False))
    assert "no gate" in report.skipped["experts"] and error(block(x), expected) < 1e-5 and not ran


@pytest.mark.parametrize("speedup", [2, 0.5])
def test_the_backend_replaces_grouped_products_that_are_faster(speedup, ran, compiling, graphs, monkeypatch):
    def decided(before, after, seconds):
        assert before() > 0 and after() > 0
        ran.clear()
        return Comparison.of([(speedup, 1)] * 5)

    def product(a, b):
        return torch.nn.functional.grouped_mm(a, b.mT, offs=ends)

    monkeypatch.setattr(compiled_experts, "compare", decided)
    ends, (a, b, gradient) = (
        torch.tensor([2, 2, 8], dtype=torch.int32),
        (torch.randint(-2, 3, shape).bfloat16().requires_grad_() for shape in [(8, 8), (3, 16, 8), (8, 16)]),
    )
    with torch.enable_grad():
        results = [each(a, b) for each in (product, torch.compile(product, backend="metasched"))]
        assert ran == [PRODUCT] * (speedup > 1)
        torch.testing.assert_close(*((y, *torch.autograd.grad(y, (a, b), gradient)) for y in results))
    assert set(ran) == (set(metasched.backward(PRODUCT)) if speedup > 1 else set())


def test_optimize_puts_back_experts_that_change_the_outputs(ran, bundle, monkeypatch):
    monkeypatch.setattr(Kernel, "__call__", lambda self, x, *others: x)
    block = tiny("mixtral", "eager").model.layers[0].mlp
    metasched.torch.optimize(block, torch.randn(1, 4, WIDTH), db=bundle, measure=False)
    assert "outputs differed" in metasched.torch.report(block).layers[0].choices[0].reason
    assert block.experts.config._experts_implementation == "eager"


def test_in_16_bits_optimize_compares_the_calls_after_the_first(ran, bundle, monkeypatch):
    right = Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda self, x, *rest: right(self, x, *rest) if len(x) > 1 else x)
    block, x = tiny("mixtral", "eager").bfloat16().model.layers[0].mlp, torch.randn(1, 4, WIDTH).bfloat16()
    for example, kept in [(lambda: block(x), True), (lambda: (block(x), block(x[:, :1])), False)]:
        metasched.torch.optimize(block, example, db=bundle, measure=False)
        assert metasched.torch.report(block).layers[0].changed == kept


@pytest.mark.parametrize(
    ("rounds", "reason"),
    [
        ([1.2, 1.3, 1.4], None),
        ([0.8, 0.9, 1.1], "the model ran at 0.90x with it"),
        ([0.7, 1.1, 1.4], "the model ran at 1.10x with it, and as little as 0.70x"),
    ],
)
def test_optimize_keeps_experts_only_for_a_clear_gain(rounds, reason, ran, bundle, monkeypatch):
    monkeypatch.setattr(expert_tuning, "compare", lambda *_: Comparison.of([(each, 1) for each in rounds]))
    block = tiny("mixtral", "eager").model.layers[0].mlp
    metasched.torch.optimize(block, torch.randn(1, 4, WIDTH), db=bundle)
    assert metasched.torch.report(block).layers[0].choices[0].reason == reason
    assert block.experts.config._experts_implementation == ("eager" if reason else "metasched")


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
    assert sorted(report.skipped) == [f"model.layers.{n}.mlp.router" for n in (0, 1)]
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
