"""Quantised layers under the compile backend: those that read one input share a launch."""

import copy
from dataclasses import replace

import pytest
import torch
from quantized import by_nearest_code
from untimed import counted_launches, tuned_without_a_race

import metasched
from metasched import InputError, Matmul
from metasched.torch import optimize


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(64, n) for n in (32, 16, 24))
        self.gate, self.up = (torch.nn.Linear(64, 40, bias=False) for _ in range(2))

    def forward(self, x):
        return (
            self.q(x).sin(),
            self.k(x).cos(),
            self.v(x).tanh(),
            torch.nn.functional.silu(self.gate(x)) * self.up(x),
        )


@torch.no_grad()
def test_layers_of_one_input_share_a_launch_and_give_the_same(target, db):
    torch.manual_seed(0)
    model, x = Layers().to(target.kind, torch.float16), torch.randn(1, 3, 64).to(target.kind, torch.float16)
    plain = copy.deepcopy(model)
    optimize(model, weights="int4:g32", db=db)
    for name, layer in model.named_children():
        plain.get_submodule(name).weight.copy_(layer.weight.dequantize())
    joined = Matmul(3, 72, 64, dtype="f16", layout="nt", weights="int4:g32", epilogue="bias")
    for workload in (joined, replace(joined, n=40, epilogue=(), gate="silu")):
        tuned_without_a_race(workload, target, db)
    metasched.refresh()

    compiled = torch.compile(model, backend="metasched", options={"db": db}, fullgraph=True)
    with counted_launches(target.kind == "cuda") as names:
        torch.testing.assert_close(compiled(x), plain(x), rtol=0.01, atol=0.005)
    assert len(names) == 2 and "3x72x64" in names[0] and "silu_gate" in names[1]

    # The graph stays, and finds that the weights no longer lie in a row.
    for n in (32, 16, 24):
        tuned_without_a_race(replace(joined, n=n), target, db)
    metasched.refresh()
    model.k.packed_v1 = model.k.packed_v1.clone()
    torch.testing.assert_close(compiled(x), plain(x), rtol=0.01, atol=0.005)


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
