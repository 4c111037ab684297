"""Quantised layers under the compile backend: their fusions, and inputs that are rounded to fp8."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from quantized import by_nearest_code
from stored import H200, add
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from untimed import counted_launches, tuned_without_a_race

import metasched
from metasched import Database, InputError, Matmul
from metasched.torch import optimize, report
from metasched.torch.inductor import packed


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(64, n) for n in (32, 16, 24))
        self.gate, self.up = (torch.nn.Linear(64, 96, bias=False) for _ in range(2))
        self.down, self.norm = torch.nn.Linear(96, 64), LlamaRMSNorm(64)
        torch.nn.init.uniform_(self.norm.weight, 0.5, 2)

    def forward(self, x):
        y = self.norm(x)
        y = x + self.down(torch.nn.functional.silu(self.gate(y)) * self.up(y))
        return self.q(y).sin(), self.k(y).cos(), self.v(y).tanh()


@torch.no_grad()
def test_layers_are_fused_and_give_the_same_where_no_kernel_has_the_fusion(target, db):
    torch.manual_seed(0)
    model, x = Layers().to(target.kind, torch.float16), torch.randn(1, 4, 64).to(target.kind, torch.float16)
    plain = copy.deepcopy(model)
    for layer in report(optimize(model, weights="int4:g32", db=db)).layers:
        plain.get_submodule(layer.name).weight.copy_(model.get_submodule(layer.name).weight.dequantize())
    int4 = partial(Matmul, dtype="f16", layout="nt", weights="int4:g32")
    fused = [
        int4(4, 96, 64, gate="silu", norm=1e-6),
        int4(4, 64, 96, epilogue="bias+add"),
        int4(4, 72, 64, epilogue="bias"),
    ]
    alone = [int4(3, 96, 64), int4(3, 64, 96, epilogue="bias")]
    for workload in fused + alone + [int4(3, n, 64, epilogue="bias") for n in (32, 16, 24)]:
        tuned_without_a_race(workload, target, db)
    metasched.refresh()

    compiled = torch.compile(model, backend="metasched", options={"db": db}, fullgraph=True)
    torch._dynamo.mark_dynamic(x, 1)
    with counted_launches(target.kind == "cuda") as names:
        torch.testing.assert_close(compiled(x), plain(x), rtol=0.01, atol=0.01)
    assert all(name.startswith(each.name) for name, each in zip(names, fused, strict=True))

    # The graph stays, and meets another M and weights that no longer lie in a row.
    model.k.packed_v1, x = model.k.packed_v1.clone(), x[0, :3].clone()[None]
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(x), plain(x), rtol=0.01, atol=0.01)


PAUSED, THROTTLED = "race with pauses; in context", "race; in context"


@pytest.mark.parametrize(
    ("fused", "apart", "gains"),
    [
        (PAUSED, PAUSED, True),
        (THROTTLED, THROTTLED, True),
        (PAUSED, THROTTLED, False),
        (PAUSED, "race with pauses; back to back", False),
        (THROTTLED, "race; back to back", False),
        ("race with pauses; back to back", "race; back to back", False),
        ("race; back to back", "race; back to back", True),
    ],
)
def test_times_of_unlike_methods_decide_no_fusion(fused, apart, gains, monkeypatch, caplog):
    call = partial(packed._PackedCall, None, (), (), (), (), (), format="int8", db=None)
    layer = call(widths=(16,))
    joined = call(widths=(16, 16), unfused=(layer, layer))
    with Database(":memory:") as database:
        record = replace(add(database, 1, 1.0, H200), provisional=False)
    records = {joined: replace(record, method=fused), layer: replace(record, method=apart)}
    monkeypatch.setattr(packed._PackedCall, "record", property(records.get))
    monkeypatch.setattr("metasched.dispatch.selection._warned", {})
    assert joined.gains == gains
    assert ("timed by another method" in caplog.text) != gains


@torch.no_grad()
def test_with_scaling_a_layer_rounds_its_input(target, db):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(200, 24, bias=False).to(target.kind, torch.float16), torch.randn(3, 200).half()
    with pytest.raises(InputError, match="scaling row is for layers with fp8 weights"):
        optimize(layer, weights="fp8:b128", scaling="row", db=db)
    workload = Matmul(3, 24, 200, dtype="f16", layout="nt", weights="fp8:b128", scaling="block")
    tuned_without_a_race(workload, target, db)
    optimize(layer, weights="fp8:b128", scaling="block", db=db)
    found, weight = layer(x.to(target.kind)).cpu().double(), layer.weight.dequantize().cpu().double()
    assert (found - torch.from_numpy(by_nearest_code(x.numpy(), 128)) @ weight.T).abs().max() < 0.003
    assert (found - x.double() @ weight.T).abs().max() > 0.01
