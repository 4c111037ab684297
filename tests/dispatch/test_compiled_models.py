"""Tuned layers under Inductor, in CUDA graphs, and in the generation loop of transformers."""

import copy
import subprocess
import sys

import pytest
import torch
from untimed import counted_launches, tuned_without_a_race

import metasched
from metasched import Matmul
from metasched.torch import TunedLinear


@pytest.fixture
def launches(gpu):
    torch.compiler.reset()
    with counted_launches(gpu) as names:
        yield names
    torch.compiler.reset()


def whole(*shape, device):
    return torch.randint(-2, 3, shape, device=device).float()


def with_tuned_layers(model, db):
    model = copy.deepcopy(model)
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            layer.__class__, layer.db = TunedLinear, db
    return model


def two_layers(device):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(inplace=True), torch.nn.Linear(64, 64))
    for parameter in model.parameters():
        parameter.data = whole(*parameter.shape, device=device)
    return model


LAYER = Matmul(16, 64, 64, layout="nt", epilogue="bias")


def test_reduce_overhead(target, db, launches):
    """On a GPU, the first call of all is made inside the graph's memory pool."""
    tuned_without_a_race(LAYER, target, db)
    model = two_layers(target.kind)
    compiled = torch.compile(with_tuned_layers(model, db), mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for _ in range(5):
            x = whole(2, 8, 64, device=target.kind)
            torch.compiler.cudagraph_mark_step_begin()
            assert torch.equal(compiled(x), model(x))
    # A graph is warmed up and recorded, and its replays launch nothing from Python.
    assert 2 <= len(launches) < 10 if target.kind == "cuda" else len(launches) == 10


@pytest.mark.gpu
@pytest.mark.parametrize("tuned", [False, True], ids=["untuned", "tuned"])
def test_a_first_call_during_capture(tuned, gpu, db, launches):
    if tuned:
        tuned_without_a_race(LAYER, gpu, db)
    x, weight, bias = (whole(*shape, device="cuda") for shape in [(16, 64), (64, 64), (64,)])
    torch.nn.functional.linear(x, weight, bias)  # PyTorch cannot start cuBLAS during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = metasched.matmul(x, weight.T, bias=bias, db=db, autotune=True)
    assert len(launches) == tuned
    assert metasched.Database.exists(db) == tuned  # no search has started
    for _ in range(2):
        x.copy_(whole(16, 64, device="cuda"))
        graph.replay()
        assert torch.equal(y, torch.nn.functional.linear(x, weight, bias))


@pytest.mark.gpu
def test_tf32_runs_the_kernel_tuned_for_it(gpu, db, launches):
    tuned_without_a_race(Matmul(128, 128, 128), gpu, db)
    tuned_without_a_race(Matmul(128, 128, 128, precision="tf32"), gpu, db)
    a, identity = torch.rand(128, 128, device="cuda"), torch.eye(128, device="cuda")
    try:
        for setting in ("highest", "high", "high", "highest"):
            torch.set_float32_matmul_precision(setting)
            c = metasched.matmul(a, identity, db=db)
            assert ("tf32" in launches.pop()) == (setting == "high")
            torch.testing.assert_close(c, a, rtol=2**-9 * (setting == "high"), atol=0)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_generate_with_a_static_cache(target, db, launches):
    """On a GPU, transformers compiles the decoding step with mode="reduce-overhead"."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
    config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2)
    model = LlamaForCausalLM(config).to(target.kind).eval()
    tuned_without_a_race(Matmul(1, 64, 64, layout="nt"), target, db)  # every layer of a decoding step
    prompt = torch.tensor([[5, 9, 17]], device=target.kind)
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, **options)
    with metasched.quiet():
        found = with_tuned_layers(model, db).generate(prompt, cache_implementation="static", **options)
    assert torch.equal(found, expected)
    assert len(launches) > 8  # more than one step of eight layers


def test_a_missing_private_name_of_pytorch_fails_loudly():
    script = (
        "import torch; del torch._C._is_tracing; import metasched; metasched.matmul(*torch.ones(2, 2, 2))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: metasched needs torch._C._is_tracing" in done.stderr
