"""Checkpoints with quantised experts, and experts that `optimize` rounds."""

import copy
import json

import pytest
import torch
import transformers
from checkpoints import rewrite_checkpoint
from folders import DATA
from safetensors import safe_open
from safetensors.torch import load_file
from tiny_experts import tiny

from metasched import InputError
from metasched.torch import QuantizedExperts, load_quantized, optimize, report

DOWN = "model.layers.0.mlp.down_proj"
IDS = torch.arange(5)[None]


def error(found, expected):
    return float(
        (found.detach().cpu().float() - expected.detach().float()).norm() / expected.detach().float().norm()
    )


def model_of(family, size):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), size)
    model = tiny(family, "eager", **sizes, num_hidden_layers=1).bfloat16()
    for stack in (each for each in model.parameters() if each.ndim == 3):
        stack.data /= size**0.5
    return model


def checkpoint(folder, model, scheme, quantized):
    """As transformers saves the model, but each expert's tensor becomes those that `quantized` gives."""
    model.save_pretrained(folder)
    state = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        state |= quantized(key, tensor) if ".experts." in key and "bias" not in key else {key: tensor}
    rewrite_checkpoint(folder, {key: each.clone().contiguous() for key, each in state.items()}, scheme)
    return folder


def in_mxfp4(key, stack):
    experts, k, n = stack.shape
    blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
    return {
        f"{key}_blocks": blocks,
        f"{key}_scales": torch.randint(124, 128, blocks.shape[:3], dtype=torch.uint8),
    }


def test_gpt_oss_computes_what_transformers_reads_back(target, tmp_path, graphs):
    checkpoint(tmp_path, model_of("gpt_oss", 64), {"quant_method": "mxfp4"}, in_mxfp4)
    unpacked = {
        "quantization_config": transformers.Mxfp4Config(dequantize=True),
        "experts_implementation": "eager",
    }
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **unpacked)
    model = load_quantized(tmp_path, device=target.kind)
    ours, plain = (each.model.layers[0].mlp.experts for each in (model, theirs))
    assert type(ours) is QuantizedExperts and all(each.ndim < 3 for each in model.parameters())
    assert torch.equal(ours.weight("down", 3).dequantize("bf16").cpu(), plain.down_proj[3].T)
    assert error(model(IDS.to(target.kind)).logits, theirs(IDS).logits) < 0.03

    inputs = (
        torch.randn(3, 64).bfloat16(),
        torch.tensor([[0, 3], [2, 4], [3, 1]]),
        torch.rand(3, 2).bfloat16(),
    )
    moved = [each.to(target.kind) for each in inputs]
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")(*moved)
    assert torch.equal(compiled, copy.deepcopy(ours)(*moved))
    inputs[1][1, 1], inputs[2][1, 1] = 0, 0  # the id outside the experts
    assert error(compiled, plain(*inputs)) < 0.02
    with pytest.raises(InputError, match="quantised experts have no gradients"):
        compiled.sum().backward()
    with torch.no_grad():
        assert torch.equal(torch.compile(ours, fullgraph=True, backend="metasched")(*moved), compiled)
        assert ours(*(each[:0] for each in moved)).shape == (0, 64)
        if target.kind == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                captured = ours(*moved)
            graph.replay()
            assert torch.equal(captured, compiled)


def in_fp8(key, weight):
    scales = torch.rand(2, 2) + 0.5
    return {key: (weight * 16).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales / 16}


def test_block_fp8_holds_what_transformers_reads_back(tmp_path):
    scheme = transformers.FineGrainedFP8Config(dequantize=True)
    checkpoint(tmp_path, model_of("deepseek_v3", 256), transformers.FineGrainedFP8Config().to_dict(), in_fp8)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=scheme)
    ours, plain = (each.model.layers[0].mlp.experts for each in (load_quantized(tmp_path), theirs))
    for name in ("gate_up", "down"):
        found = torch.stack([ours.weight(name, expert).dequantize() for expert in range(4)])
        assert error(found, getattr(plain, f"{name}_proj")) < 2**-8


def written_experts(folder, family, name, change=dict):
    """Every expert is a layer that the format's library wrote, eight times over, with a factor of its own."""
    file, factors = DATA / f"checkpoints/{name}.safetensors", {}
    written = {key.removeprefix(f"{DOWN}."): each for key, each in load_file(file).items()}
    expected = written.pop("expected").repeat(1, 8)

    def quantized(key, _):
        module, factors[key] = key.removesuffix(".weight"), 2.0 ** (len(factors) - 6)
        tensors = {}
        for part, each in written.items():
            axis = 0 if part.startswith("weight") else -1
            each = each if part in ("g_idx", "weight_shape") else torch.cat([each] * 8, axis)
            tensors[part] = torch.tensor([256, 256]) if part == "weight_shape" else each
            tensors[part] = each * factors[key] if "scale" in part else tensors[part]
        return {f"{module}.{part}": each for part, each in change(tensors).items()}

    scheme = json.loads(safe_open(file, "pt").metadata()["quantization_config"])
    checkpoint(folder, model_of(family, 256), scheme, quantized)
    return {key: expected * factor for key, factor in factors.items()}


@pytest.mark.parametrize(
    ("family", "name", "projections"),
    [
        ("qwen3_moe", "autogptq-g128", "gate_proj up_proj down_proj"),
        ("mixtral", "autoawq", "w1 w3 w2"),
        ("qwen3_moe", "compressed-tensors-w4a16_asym", "gate_proj up_proj down_proj"),
    ],
)
def test_each_expert_holds_what_its_library_reads_back(family, name, projections, tmp_path):
    expected = written_experts(tmp_path, family, name)
    layer = load_quantized(tmp_path).model.layers[0].mlp.experts
    probe = torch.arange(3.0 * 256).view(3, 256).square().mul(0.37).sin()
    for expert in range(4):
        weights = torch.cat([layer.weight(each, expert).dequantize() for each in ("gate_up", "down")])
        for projection, weight in zip(projections.split(), weights.chunk(3), strict=True):
            (wanted,) = (each for key, each in expected.items() if f".{expert}.{projection}." in key)
            assert error(probe @ weight.T, wanted) < 2**-8


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptqmodel-v2-act-order", dict, "experts with an activation order are not supported"),
        ("autoawq", lambda each: each | {"bias": torch.ones(256)}, "with biases"),
        ("autoawq", lambda each: {"qweight": each["qweight"]}, "lacks .*experts.0.w1.qzeros"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(name, change, message, tmp_path):
    written_experts(tmp_path, "mixtral", name, change)
    with pytest.raises(InputError, match=message):
        load_quantized(tmp_path)


def test_optimize_rounds_the_experts_and_tunes_them(target, db):
    block = model_of("gpt_oss", 64).model.layers[0].mlp.to(target.kind)
    x, original = torch.randn(1, 3, 64, device=target.kind).bfloat16(), copy.deepcopy(block)
    with pytest.raises(InputError, match="trials"):
        optimize(block, x, weights="mxfp4", db=db, trials=-1)
    assert torch.equal(block(x)[0], original(x)[0]), "a failure must leave the model as it was"
    assert "multiple of 128" in report(optimize(block, weights="int4:g128")).skipped["experts"]

    found = report(optimize(block, x, weights="mxfp4", db=db, trials=1, strategy="replay-trace"))
    assert [(each.name, each.changed) for each in found.layers] == [("experts", True)]
    assert block.experts.layer(2).weights == "mxfp4" and block.experts.db == db
    assert 0.01 < found.difference < 0.3
    assert found.difference == pytest.approx(error(block(x)[0], original(x)[0].cpu()), rel=0.05)


def test_scaling_goes_to_experts_with_fp8_weights():
    block = model_of("mixtral", 128).model.layers[0].mlp
    with pytest.raises(InputError, match="scaling block is for layers with fp8:b128 weights"):
        optimize(block, weights="int8", scaling="block")
    assert type(block.experts) is not QuantizedExperts
    layer = optimize(block, weights="fp8:b128", scaling="block").experts.layer()
    assert layer.rounds and layer.scaling == "block"
