"""`torch.compile(backend="metasched")`.

Most tests let Inductor prepare the graph and run our pass, and then run that graph as it is, because
generating its code would take seconds.
"""

import copy
import functools
from dataclasses import replace

import pytest
import torch
import torch._inductor.compile_fx
import transformers
from tiny_models import (
    BATCHED,
    BIASED,
    FOR_INPUT,
    FOR_WEIGHT,
    GATE,
    GATE_UP,
    HALF,
    NORMED_GATE,
    PLAIN,
    QKV,
    RESIDUAL,
    WIDTH,
    bert,
    gpt2,
    hits,
    llama,
    planted,
    product,
    token_ids,
)
from torch._dynamo.utils import counters
from torch.nn import functional
from torch.testing import assert_close
from untimed import tuned_without_a_race, won_by_the_library

import metasched
from metasched.torch import optimize, survey
from metasched.torch.fused_op import fused
from metasched.torch.inductor import attention, choosing

close = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield
    torch.compiler.reset()


@pytest.fixture
def fusions_gain(monkeypatch):
    """A fusion's made-up saving is the number of nodes that it replaces."""
    monkeypatch.setattr(choosing, "saving", lambda call, *_: len(call.nodes))
    metasched.refresh()


@pytest.fixture
def everything_wins(graphs, monkeypatch):
    """Every call that is proposed is made. With no kernel, the operator computes it by PyTorch."""
    monkeypatch.setattr(choosing, "_is_served", lambda *_: True)
    monkeypatch.setattr(choosing, "_has_faster_kernel", lambda *_: True)
    monkeypatch.setattr(choosing, "saving", made_up_saving)
    metasched.refresh()
    return lambda: [fusions_of(node) for graph in graphs for node in graph.nodes if node.target is fused]


def made_up_saving(call, *_):
    return len(call.steps) + 10 * (call.linear + bool(call.norm)) + 20 * bool(call.gate)


def fusions_of(node):
    gate, _, norm, *_ = node.args[7:] or (None,) * 3
    return "+".join(filter(None, (norm and "norm", gate and f"{gate} gate", node.args[3])))


def compiled(function, db=None, dynamic=False, **options):
    return torch.compile(
        function, backend="metasched", fullgraph=True, dynamic=dynamic, options={"db": db, **options}
    )


def linear(x, w, bias=None):
    return functional.linear(x, w, bias)


# Of x [2,4,K], a weight, a bias, and a tensor like the result.
EPILOGUES = {
    "bias+relu": lambda x, w, b, t: linear(x, w, b).relu(),
    "bias+gelu+add": lambda x, w, b, t: t + functional.gelu(x @ w.T + b),
    "gelu_tanh+mul": lambda x, w, b, t: functional.gelu(linear(x, w), approximate="tanh") * t,
    "gelu_tanh": lambda x, w, b, t: transformers.activations.NewGELUActivation()(linear(x, w)),
    "silu+mul": lambda x, w, b, t: t * functional.silu(linear(x, w)),
    "scale(0.25,1.0)+silu": lambda x, w, b, t: (y := linear(x, w) / 4 + 1) * y.sigmoid(),
    "scale(2)+add": lambda x, w, b, t: torch.addmm(t.flatten(0, 1), x.flatten(0, 1), w, alpha=2),
    "add": lambda x, w, b, t: torch.baddbmm(t, x, w.expand(2, -1, -1)),
    "relu gate+bias": lambda x, w, b, t: linear(x, w).relu() * linear(x, w.flip(0)) + b,
    "norm+bias": lambda x, w, b, t: linear(functional.rms_norm(x, (WIDTH,), b, 0.5), w, b),
}
# No step of these may be fused, or fewer than it seems.
NEAR_MISSES = [
    ("", lambda x, w, b, t: functional.relu6(linear(x, w))),
    ("", lambda x, w, b, t: (y := linear(x, w)) * (1.702 * y).sigmoid()),
    ("", lambda x, w, b, t: ((y := linear(x, w)).relu(), y)),
    ("", lambda x, w, b, t: torch.add(linear(x, w), t, alpha=2)),
    ("", lambda x, w, b, t: linear(x, w) * b),
    ("", lambda x, w, b, t: linear(x, w) + t[:1]),
    ("", lambda x, w, b, t: linear(x, w) + t.double()),
    ("", lambda x, w, b, t: linear(x, w).view(16, 16) + b[:16]),
    ("", lambda x, w, b, t: torch.addmm(b, x[0], w, beta=0.5)),
    ("", lambda x, w, b, t: torch.addmm(b * torch.nan, x[0], w, beta=0)),
    ("relu", lambda x, w, b, t: linear(x, w).relu().int() + 1),
    ("", lambda x, w, b, t: (linear(y := functional.rms_norm(x, (WIDTH,), b, 0.5), w), y)),
    ("", lambda x, w, b, t: linear(b * (x * (t.pow(2).mean(-1, True) + 0.5).rsqrt()), w)),
    ("", lambda x, w, b, t: linear(b * (x * (x.pow(4).mean(-1, True) + 0.5).rsqrt()), w)),
    ("", lambda x, w, b, t: linear(b * (x * (x.pow(2).mean(0, True) + 0.5).rsqrt()), w)),
    ("", lambda x, w, b, t: linear(t * (x * (x.pow(2).mean(-1, True) + 0.5).rsqrt()), w)),
]


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
def test_epilogues_are_recognised(dtype, dynamic, everything_wins):
    cases = [*EPILOGUES.items(), *NEAR_MISSES]
    torch.manual_seed(0)
    shapes = (2, 4, WIDTH), (WIDTH, WIDTH), (WIDTH,), (2, 4, WIDTH)
    inputs = [[torch.randn(shape, dtype=dtype) for shape in shapes] for _ in cases]

    for x, _, _, t in inputs if dynamic else ():
        torch._dynamo.maybe_mark_dynamic(x, 1), torch._dynamo.maybe_mark_dynamic(t, 1)

    def together(inputs):
        return [function(*given) for (_, function), given in zip(cases, inputs, strict=True)]

    tolerance = close if dtype == torch.float32 else {"rtol": 0.05, "atol": 0.2}
    assert_close(compiled(together, dynamic=None)(inputs), together(inputs), **tolerance)
    # No kernel takes a batch with a varying M.
    assert everything_wins() == [epilogue for epilogue, _ in cases if not (dynamic and epilogue == "add")]


@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (llama, ["", "", "", "add", "norm+silu gate", "add", "norm"]),
        (functools.partial(llama, hidden_act="gelu"), ["", "", "", "add", "norm+gelu gate", "add", "norm"]),
        (gpt2, ["bias", "bias+add", "bias+gelu_tanh", "bias+add", ""]),
        (bert, ["bias", "bias", "bias", "bias+add", "bias+gelu", "bias+add", "bias"]),
    ],
    ids=["llama", "gelu gate", "gpt2", "bert"],
)
def test_the_fusions_of_models(build, wanted, everything_wins):
    model, ids = build(use_cache=False) if "llama" in repr(build) else build(), token_ids(2, 4)
    assert_close(compiled(model)(ids)[0], model(ids)[0], **close)
    assert sorted(everything_wins()) == sorted(wanted)


def test_a_gate_needs_one_input_and_sole_use_of_its_up(everything_wins):
    x, t, w = torch.randn(8, WIDTH), torch.randn(8, WIDTH), torch.randn(WIDTH, WIDTH)

    def near_misses(x, t, w):
        return linear(x, w).relu() * linear(t, w), linear(x, -w).relu() * (up := linear(x, w + 1)), up

    assert_close(compiled(near_misses)(x, t, w), near_misses(x, t, w), **close)
    assert not any("gate" in each for each in everything_wins())


def test_a_decoding_step_is_searched_as_its_fusions(target, db, graphs):
    model, ids = llama(target.kind, use_cache=False), token_ids(1, 1, device=target.kind)
    survey.lay_in_a_row([getattr(model.model.layers[0].self_attn, f"{each}_proj").weight for each in "qkv"])
    with metasched.record() as seen:
        compiled(model, db)(ids)
    wanted = [replace(QKV, norm=1e-6), RESIDUAL, NORMED_GATE, replace(PLAIN, norm=1e-6)]
    of_layers = {each for each in seen if each.k == WIDTH}  # some releases take a product for the rotation
    assert of_layers == {replace(each.at(1), constant=target.kind == "cuda") for each in wanted}


@pytest.mark.gpu
def test_weights_that_a_running_kernel_may_write_are_not_constant(db, graphs):
    x, w = torch.randn(2, WIDTH, device="cuda"), torch.randn(WIDTH, WIDTH, device="cuda")

    def three(x, w):
        return linear(x, w), linear(x[:1].sin(), w), linear(x.repeat(2, 1).sin(), w.sin())

    with metasched.record() as seen:
        compiled(three, db)(x, w)
    assert {each.m: each.constant for each in seen} == {2: False, 1: True, 4: False}


def test_a_norm_and_a_gate_run_as_one_kernel(target, tmp_path_factory, graphs, caplog):
    db = planted(tmp_path_factory, target, NORMED_GATE)
    model, ids = llama(target.kind, use_cache=False), token_ids(2, 4, device=target.kind)
    layer = model.model.layers[0]
    torch.nn.init.normal_(layer.post_attention_layernorm.weight)
    with caplog.at_level("INFO", "metasched"):
        assert_close(compiled(model, db)(ids).logits, model(ids).logits, **close)
    assert f"fusing {NORMED_GATE.at(8)} saves" in caplog.text

    x, norm, mlp = torch.randn(8, WIDTH, device=target.kind), layer.post_attention_layernorm, layer.mlp
    expected = functional.silu(mlp.gate_proj(norm(x))) * mlp.up_proj(norm(x))
    for up, calls in [
        (mlp.up_proj.weight, {NORMED_GATE.at(8): 1}),
        (mlp.up_proj.weight.T.contiguous().T, {}),
    ]:
        with hits() as ran:
            found = fused(
                x, [mlp.gate_proj.weight], True, "", [], db, None, "silu", up, norm.weight, 1e-6, True
            )
        assert_close(found, expected, **close)
        assert ran == calls


@pytest.mark.parametrize("way", ["folded", "summed", "staged"])
def test_attention_for_one_token(way, graphs, monkeypatch):
    steps = []
    monkeypatch.setattr(attention, "faster_way", lambda step: steps.append(step) or getattr(step, way))
    query, keys, values = torch.randn(2, 6, 1, 8), torch.randn(2, 3, 5, 8), torch.randn(2, 3, 5, 8)
    seen = torch.tensor([[True, False, True, True, False], [False] * 5])[:, None, None]

    def several(query, keys, values, seen):
        def repeated(query, **options):
            both = (transformers.models.llama.modeling_llama.repeat_kv(each, 2) for each in (keys, values))
            return functional.scaled_dot_product_attention(query, *both, **options)

        return [
            repeated(query, attn_mask=seen),
            repeated(query, attn_mask=seen * 2.0, scale=0.7),
            functional.scaled_dot_product_attention(query[:, :3], keys, values),
            repeated(query, is_causal=True),
            repeated(query.repeat(1, 1, 2, 1)),
            repeated(query, attn_mask=query[..., :5]),
        ]

    assert_close(compiled(several)(query, keys, values, seen), several(query, keys, values, seen), **close)
    assert [step.heads for step in steps] == [2, 2, 1]


@pytest.mark.gpu
def test_the_ways_of_attention_are_raced(caplog):
    step = attention.Step(2, 2, 4, 33, 64, 0.125, torch.bfloat16, torch.bool, torch.device("cuda", 0))
    with caplog.at_level("INFO", "metasched"):
        attention.faster_way(step)
    assert all(f"{way}, saves" in caplog.text for way in ("summed", "staged", "folded"))


def test_only_what_measured_faster_is_replaced(target, db, graphs, monkeypatch, caplog):
    tuned_without_a_race(PLAIN, target, db)
    tuned_without_a_race(RESIDUAL, target, db)
    won_by_the_library(BIASED.at(8), target, db)
    monkeypatch.setattr(choosing, "saving", lambda *_: -1e-6)
    x, w, other = (torch.randn(rows, WIDTH, device=target.kind) for rows in (8, WIDTH, 24))

    def three(x, w, other):
        return linear(x, w) + x, linear(x, w, w[0]), linear(x, other)

    with hits() as ran:
        assert_close(compiled(three, db)(x, w, other), three(x, w, other), **close)
    assert ran == {PLAIN.at(8): 1}
    assert sum(node.target is fused for node in graphs[0].nodes) == 1
    assert "metasched tune 8x24x32" in caplog.text


def test_batches_autocast_and_the_backward_graph(target, tmp_path_factory, graphs):
    db = planted(tmp_path_factory, target, PLAIN, BATCHED, HALF, FOR_INPUT, FOR_WEIGHT)
    x, w = (
        torch.randn(shape, device=target.kind, requires_grad=True)
        for shape in [(2, 4, WIDTH), (WIDTH, WIDTH)]
    )

    def step(x, w):
        with torch.autocast(target.kind, torch.bfloat16):
            narrow = linear(x.detach(), w.detach(), w.detach()[0])
        return linear(x, w).square().sum(), narrow, x.detach() @ torch.stack([w, -w]).detach()

    outcomes = []
    with torch.enable_grad(), hits() as ran:
        for function in (step, compiled(step, db)):
            loss, narrow, stacked = function(x, w)
            outcomes.append((narrow, [loss, stacked, torch.autograd.grad(loss, (x, w))]))
    assert_close(outcomes[1][0], outcomes[0][0], rtol=0.02, atol=0.1)
    assert_close(outcomes[1][1], outcomes[0][1], rtol=1e-4, atol=1e-2)
    assert ran == dict.fromkeys([PLAIN.at(8), BATCHED, HALF.at(8), FOR_INPUT.at(8), FOR_WEIGHT], 1)


def test_a_tensor_parallel_shard(cpu, tmp_path_factory, graphs):
    from torch import distributed
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
    from torch.testing._internal.distributed.fake_pg import FakeStore

    layer, x = torch.nn.Linear(WIDTH, 2 * WIDTH, bias=False), torch.randn(8, WIDTH)
    expected = layer(x)[:, :WIDTH]
    # The first of two ranks. A split by columns exchanges nothing, so it needs no real backend.
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        parallelize_module(layer, init_device_mesh("cpu", (2,)), ColwiseParallel(), src_data_rank=None)
        with hits() as ran:
            assert_close(compiled(layer, planted(tmp_path_factory, cpu, PLAIN))(x), expected, **close)
    finally:
        distributed.destroy_process_group()
    assert ran == {PLAIN.at(8): 1}


def test_one_graph_serves_every_m(target, tmp_path_factory, graphs, fusions_gain):
    db = planted(tmp_path_factory, target, PLAIN, GATE)
    mlp = llama(target.kind).model.layers[0].mlp
    function = compiled(mlp, db, dynamic=True)
    with hits() as ran:
        for rows in (5, 12, 40):
            x = torch.randn(1, rows, WIDTH, device=target.kind)
            assert_close(function(x), mlp(x), **close)
    assert len(graphs) == 1 and ran == {GATE.at(5): 1, PLAIN.at(5): 2, GATE.at(12): 1, PLAIN.at(12): 2}


def test_autotune_searches_a_range_for_a_varying_m(target, db, graphs, monkeypatch):
    layer = torch.nn.Linear(WIDTH, WIDTH, bias=False).to(target.kind)
    function = compiled(layer, db, dynamic=True, autotune=True, trials=1)
    monkeypatch.setattr(choosing, "_has_faster_kernel", lambda *_: True)
    for rows in (20, 30, 70):
        x = torch.randn(rows, WIDTH, device=target.kind)
        assert_close(function(x), layer(x), **close)
    with metasched.Database(db) as database:
        found = {
            each.workload: database.count_trials(each.workload, target) for each in database.best_records()
        }
    assert len(graphs) == 1 and found == {product(m=64, min_m=17): 1, product(m=256, min_m=65): 1}


def test_weights_that_no_longer_lie_in_a_row(target, tmp_path_factory, graphs, fusions_gain):
    """Dynamo gives the graph of one module to another of its kind."""
    db = planted(tmp_path_factory, target, PLAIN, GATE_UP)
    mlp, x = llama(target.kind).model.layers[0].mlp, torch.randn(8, WIDTH, device=target.kind)
    expected, call = mlp(x), compiled(lambda mlp, x: mlp(x))
    optimize(mlp, db=db, measure=False)
    with hits() as ran:
        assert_close(call(mlp, x), expected, **close)
    assert ran == {GATE_UP.at(8): 1, PLAIN.at(8): 1}
    mlp.gate_proj.weight.data, mlp.up_proj.weight.data = mlp.up_proj.weight.data, mlp.gate_proj.weight.data
    with hits() as ran:
        found = call(mlp, x)
    assert_close(found, metasched.torch.restore(mlp)(x), **close)
    assert len(graphs) == 1 and ran == {PLAIN.at(8): 3}


def test_a_fusion_is_raced_against_its_unfused_calls(target, tmp_path_factory, graphs, caplog):
    db = planted(tmp_path_factory, target, PLAIN, QKV, GATE, RESIDUAL)
    model, ids = llama(target.kind, use_cache=False), token_ids(2, 4, device=target.kind)
    expected = model(ids).logits
    optimize(model, db=db, measure=False)
    metasched.refresh()
    with caplog.at_level("INFO", "metasched"), hits() as ran:
        assert_close(compiled(model)(ids).logits, expected, **close)
    raced = [each.at(8) for each in (QKV, GATE, RESIDUAL)]
    assert all(f"fusing {each} saves" in caplog.text and ran[each] > 5 for each in raced)
    assert ran[PLAIN.at(8)] > ran[QKV.at(8)]


def test_the_operator_trusts_no_operand(target, tmp_path_factory):
    db = str(planted(tmp_path_factory, target, PLAIN, GATE))
    x, w = torch.randn(8, WIDTH, device=target.kind), torch.randn(WIDTH, WIDTH, device=target.kind)
    wide = torch.randn(8, 2 * WIDTH + 1, device=target.kind)
    for a, other in [
        (x, x),
        (wide[:, :WIDTH], x),
        (x, wide[:, 1::2]),
        (x._neg_view(), x),
        (x.T.contiguous().T, x),
    ]:
        expected = functional.silu(linear(a, w)) * other
        assert_close(fused(a, [w], True, "silu+mul", [other], db, None), expected, **close)
    with pytest.raises(RuntimeError):
        fused(x, [w], True, "silu+mul", [x[:4]], db, None)
    torch.library.opcheck(fused, (x, [w], True, "silu+mul", [x], db, None))


def test_options_are_checked():
    for options, message in [
        ({"auto_tune": True}, "unknown option auto_tune"),
        ({"time": "soon"}, "duration"),
    ]:
        with pytest.raises(Exception, match=message):
            compiled(torch.sin, **options)(torch.ones(1))


def test_inductors_cache_notices_new_records(target, db, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    x, w = (torch.randn(rows, WIDTH, device=target.kind) for rows in (8, WIDTH))

    def compile_anew():
        torch.compiler.reset()
        counters.clear()
        with hits() as ran:
            assert_close(compiled(linear, db)(x, w), linear(x, w), **close)
        return bool(ran), bool(counters["inductor"]["fxgraph_cache_hit"])

    assert [compile_anew(), compile_anew()] == [(False, False), (False, True)]
    with monkeypatch.context() as as_another_process:
        as_another_process.setattr("metasched.runtime.source.change_listeners", [])
        tuned_without_a_race(PLAIN, target, db)
    assert [compile_anew(), compile_anew()] == [(True, False), (True, True)]


def test_generate_through_inductor(target, tmp_path_factory, fusions_gain):
    """After `optimize`, whose database it finds. On a GPU each step replays a CUDA graph."""
    db = planted(tmp_path_factory, target, PLAIN, QKV, GATE, RESIDUAL)
    model, ids = llama(target.kind), token_ids(1, 3, device=target.kind)
    greedy = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    expected = copy.deepcopy(model).generate(ids, **greedy)
    settings = transformers.CompileConfig(backend="metasched", fullgraph=True)
    settings._compile_all_devices = True
    optimize(model, db=db, measure=False)
    with hits() as ran:
        found = model.generate(ids, cache_implementation="static", compile_config=settings, **greedy)
    assert torch.equal(found, expected)
    steps = ran[QKV.at(1)]
    assert (ran[GATE.at(1)], ran[RESIDUAL.at(1)]) == (steps, 2 * steps)
    assert steps == 5 if target.kind == "cpu" else steps < 5  # a replay launches nothing from Python
