"""`torch.compile(backend="metasched")`.

Most tests let Inductor prepare the graph and run our pass, and then run that graph as it is, because
generating its code would take seconds.
"""

import copy
import subprocess
import sys

import pytest
import torch
import torch._inductor.compile_fx
import transformers
from compiling import close, compiled, linear
from tiny_models import (
    BATCHED,
    BIASED,
    FOR_INPUT,
    FOR_WEIGHT,
    GATE,
    GATE_UP,
    HALF,
    PLAIN,
    QKV,
    RESIDUAL,
    WIDTH,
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
from metasched.torch import optimize
from metasched.torch.fused_op import fused
from metasched.torch.inductor import choosing, racing
from metasched.torch.timing import Comparison

pytestmark = pytest.mark.usefixtures("fresh_compiler")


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


def sum_between_products(x, w):
    return (linear(x, w) + x) @ w


def test_a_race_on_the_cpu_times_nothing_but_the_operators(cpu, db, graphs, monkeypatch):
    """Our reading of the graph would count against PyTorch, and so would its dispatcher for tracing."""
    tuned_without_a_race(RESIDUAL, cpu, db)
    entered = set()

    def watching(before, after, _):
        before()
        sys.setprofile(lambda frame, *_: entered.add(frame.f_globals.get("__name__", "")))
        try:
            before()
        finally:
            sys.setprofile(None)
        return Comparison(1.0, 2.0, 2.0, 2.0)

    monkeypatch.setattr(racing, "compare", watching)
    compiled(sum_between_products, db)(torch.randn(8, WIDTH), torch.randn(WIDTH, WIDTH))
    watched = {each for each in entered if each.startswith(("metasched", "torch._decomp"))}
    assert watched == {racing.__name__, "metasched.torch.timing", "metasched.torch.fused_op"}


@pytest.mark.parametrize(("saved", "calls"), [(10e-6, 0), (20e-6, 1)])
def test_on_the_cpu_a_fusion_must_pay_for_its_call(saved, calls, cpu, db, graphs, monkeypatch):
    tuned_without_a_race(RESIDUAL, cpu, db)
    monkeypatch.setattr(choosing, "saving", lambda *_: saved)
    compiled(sum_between_products, db)(torch.randn(8, WIDTH), torch.randn(WIDTH, WIDTH))
    assert sum(node.target is fused for node in graphs[0].nodes) == calls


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


def test_the_backend_is_found_by_name():
    """With no import where the package is installed, and after one where it is not."""
    script = """
import importlib.metadata, torch
if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="metasched"):
    import metasched.torch
torch.compile(abs, backend="metasched")
import metasched.torch
assert torch._dynamo.lookup_backend("metasched") is metasched.torch.backend
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
