"""What the compile backend finds in a graph: epilogues, gates and norms."""

import functools
import re
from dataclasses import replace

import pytest
import torch
import torch._inductor.compile_fx
import transformers
from compiling import close, compiled, linear
from tiny_models import (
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
    token_ids,
)
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from torch.testing import assert_close

import metasched
from metasched.torch import survey
from metasched.torch.fused_op import fused
from metasched.torch.inductor import choosing

pytestmark = pytest.mark.usefixtures("fresh_compiler")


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


def test_an_outer_product_is_left_for_inductor_to_fuse(monkeypatch):
    monkeypatch.setattr(choosing, "_has_faster_kernel", lambda *_: True)

    def outer(a, b):
        return (a @ b).view(-1).cos(), a[0] @ b[0], b.mT @ a.mT

    a, b = torch.randn(2, 1, 5).mT, torch.randn(2, 1, 3)
    found, code = run_and_get_code(compiled(outer), a, b)
    assert_close(found, outer(a, b), check_stride=True, **close)
    assert "cpp_fused" in code[0] and not re.search(r"extern_kernels\.|metasched\.fused", code[0])
