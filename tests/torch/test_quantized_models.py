"""Published checkpoints, and models that are rounded: their layers stay packed, and compute the same."""

import copy
import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from checkpoints import rewrite_checkpoint
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_models import PLAIN, hits, planted, token_ids
from tiny_models import llama as tiny_llama

import metasched
from metasched import InputError
from metasched.torch import QuantizedLinear, layer_tuning, load_quantized, optimize, report

# Layers that each format's own library wrote and read back: see make.py there.
WRITTEN = Path(__file__).parents[1] / "data/checkpoints"
DOWN = "model.layers.0.mlp.down_proj"
FORMATS = {
    "autogptq-g128": "int4:g128",
    "autogptq-by-row": "int4:g128",
    "gptqmodel-v1-act-order": "int4:g64",
    "gptqmodel-v2-act-order": "int4:g64",
    "autoawq": "int4:g128",
    "compressed-tensors-w4a16": "int4:g128",
    "compressed-tensors-w4a16_asym": "int4:g128",
    "compressed-tensors-w8a8": "int8",
    "compressed-tensors-fp8_dynamic": "fp8",
    "compressed-tensors-fp8_block": "fp8:b128",
    "compressed-tensors-nvfp4": "nvfp4",
    "compressed-tensors-mxfp4a16": "mxfp4",
    "transformers-fp8": "fp8:b128",
    "modelopt-nvfp4": "nvfp4",
}


def probe(k):
    return torch.arange(3.0 * k).view(3, k).square().mul(0.37).sin()


def llama(hidden=32, **settings):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": 256,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    return (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes, **settings))
        .half()
        .eval()
    )


def checkpoint(folder, name, scheme=(), tensors=(), **settings):
    """A whole checkpoint around the written layers. Returns the model before them, and their products."""
    about = safe_open(WRITTEN / f"{name}.safetensors", "pt").metadata()
    model, written = llama(int(about["hidden_size"]), **settings), load_file(WRITTEN / f"{name}.safetensors")
    model.save_pretrained(folder)
    expected = {key.removesuffix(".expected"): written.pop(key) for key in list(written) if "expected" in key}
    plain = load_file(folder / "model.safetensors")
    state = {key: value for key, value in plain.items() if key.rpartition(".")[0] not in expected}
    state = {key: value for key, value in (state | written | dict(tensors)).items() if value is not None}
    rewrite_checkpoint(folder, state, json.loads(about["quantization_config"]) | dict(scheme))
    return model, expected


def dense_weight(layer):
    weight = layer.weight.dequantize()
    return weight if layer.order is None else weight[:, layer.order.argsort()]


def error(found, expected):
    return float(
        (found.detach().cpu().float() - expected.detach().float()).norm() / expected.detach().float().norm()
    )


def test_every_written_file_is_read():
    assert {file.stem for file in WRITTEN.glob("*.safetensors")} == FORMATS.keys()


@pytest.mark.parametrize("name", FORMATS)
def test_layers_hold_what_their_library_reads_back(name, tmp_path):
    plain, expected = checkpoint(tmp_path, name)
    model = load_quantized(tmp_path)
    assert type(model) is transformers.LlamaForCausalLM and not model.training
    packed = {key: each for key, each in model.named_modules() if isinstance(each, QuantizedLinear)}
    assert packed.keys() == expected.keys()
    for key, layer in packed.items():
        assert (layer.format, layer.bias, layer.order is not None) == (FORMATS[name], None, "order" in name)
        # The libraries round what they read back to 16 bits.
        assert error(probe(layer.in_features) @ dense_weight(layer).T, expected[key]) < 2**-8
    kept = {key: each for key, each in plain.named_parameters() if key.rpartition(".")[0] not in expected}
    torch.testing.assert_close(dict(model.named_parameters()), kept, rtol=0, atol=0)


def test_an_untuned_checkpoint_generates_on_default_kernels(target, tmp_path):
    plain, _ = checkpoint(tmp_path, "gptqmodel-v1-act-order", tie_word_embeddings=True)
    state = load_file(tmp_path / "model.safetensors")  # into two shards, which cut through a layer
    shards = {key: f"part-{place % 2}.safetensors" for place, key in enumerate(sorted(state))}
    for file in set(shards.values()):
        save_file({key: state[key] for key in state if shards[key] == file}, tmp_path / file)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    model = load_quantized(tmp_path, device=target.kind)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    plain.get_submodule(DOWN).weight.data = dense_weight(model.get_submodule(DOWN)).cpu().half()
    for length in (3, 260):  # the second goes in slices
        ids = torch.arange(length)[None] % 16
        assert error(model(ids.to(target.kind)).logits, plain(ids).logits) < 2e-3
    tokens = model.generate(ids[:, :3].to(target.kind), max_new_tokens=3, do_sample=False)
    assert torch.equal(tokens.cpu(), plain.generate(ids[:, :3], max_new_tokens=3, do_sample=False))

    layer, x = model.get_submodule(DOWN), probe(256).half().to(target.kind).requires_grad_()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(compiled, layer(x))
    compiled.sum().backward()
    assert error(x.grad, plain.get_submodule(DOWN).weight.sum(0).expand(3, -1)) < 2e-3
    with pytest.raises(InputError, match="has 255 features, and the layer takes 256"):
        layer(x[:, 1:])
    assert layer(x[:0]).shape == (0, 32)
    with torch.no_grad():  # a call that nothing watches goes around PyTorch's dispatcher
        misaligned, negated = torch.cat([x[0, :1], x.flatten()])[1:].view(1, 3, 256), torch._neg_view(-x)
        assert torch.equal(layer(misaligned), compiled[None]) and torch.equal(layer(negated), compiled)
        assert torch.equal(layer(x[1]), layer(x[1:2])[0])
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            layer(x)
        assert "metasched::packed_linear" in {each.name for each in profile.events()}
    other = QuantizedLinear(metasched.quantize(torch.ones(32, 256), layer.format), order=torch.arange(256))
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other.to(target.kind)(x), compiled)
    if target.kind == "cuda":
        with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = layer(x[:2])
        graph.replay()
        assert torch.equal(captured, compiled[:2])


def ct_weights(**weights):
    return {
        "config_groups": {"0": {"weights": {"type": "int", "num_bits": 4, "strategy": "group"} | weights}}
    }


@pytest.mark.parametrize(
    ("name", "scheme", "tensors", "message"),
    [
        ("autoawq", {"quant_method": "bitsandbytes"}, {}, "method bitsandbytes is not supported"),
        ("autoawq", {"version": "gemv"}, {}, "AWQ in the version gemv is not supported"),
        ("autoawq", {"group_size": 64}, {}, "down_proj: it has 2 scales a row, which groups of 64 do not"),
        ("autoawq", {}, {f"{DOWN}.qzeros": None}, f"the checkpoint lacks {DOWN}.qzeros"),
        ("autoawq", {}, {"model.norm.weight": None}, "the checkpoint lacks model.norm.weight"),
        ("autoawq", {}, {"model.layers.0.mlp.act.scales": torch.ones(256)}, "scales by .*act.scales"),
        (
            "autoawq",
            {},
            {"model.layers.0.mlp.experts.0.qweight": torch.ones(1)},
            "experts.0 is quantised, but",
        ),
        ("autogptq-g128", {"bits": 3}, {}, "GPTQ with 3 bits is not supported"),
        ("autogptq-g128", {"checkpoint_format": "marlin"}, {}, "format marlin is not supported"),
        ("autogptq-g128", {}, {f"{DOWN}.g_idx": torch.zeros(256)}, "groups differ in size"),
        ("compressed-tensors-w4a16", ct_weights(num_bits=8), {}, "int8 by group is not supported"),
        ("compressed-tensors-w4a16", {"transform_config": {"u": 1}}, {}, "with transforms is not supported"),
        ("transformers-fp8", {"weight_block_size": [64, 64]}, {}, r"blocks of \[64, 64\] is not supported"),
        ("modelopt-nvfp4", {"quant_algo": "W4A8_AWQ"}, {}, "W4A8_AWQ is not supported"),
        (
            "modelopt-nvfp4",
            {},
            {f"{DOWN}.pre_quant_scale": torch.ones(256)},
            "pre_quant_scale is not supported",
        ),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(name, scheme, tensors, message, tmp_path):
    checkpoint(tmp_path, name, scheme, tensors)
    with pytest.raises(InputError, match=message):
        load_quantized(tmp_path)


def test_a_folder_without_a_quantised_model_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*config\.json"):
        load_quantized(tmp_path)
    llama().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="has no quantization_config"):
        load_quantized(tmp_path)


def test_layers_that_keep_their_precision_get_tuned_kernels(cpu, tmp_path_factory, monkeypatch):
    db, model, ids = planted(tmp_path_factory, cpu, PLAIN), tiny_llama(), token_ids(1, 3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(layer_tuning, "keep_what_helps", Mock(side_effect=KeyboardInterrupt))
        optimize(model, ids, weights="int8", db=db, measure=False)
    assert torch.equal(model(ids).logits, tiny_llama()(ids).logits), "the rounding must be undone too"

    clone, cloned = torch.Tensor.clone, set()
    monkeypatch.setattr(torch.Tensor, "clone", lambda self: cloned.add(self.dtype) or clone(self))
    for example in (ids, None):
        optimize(model, example, weights="int8", db=db, measure=False)
        assert cloned and torch.int32 not in cloned, "packed weights must not be copied"
        with torch.no_grad(), hits() as ran:
            model(ids)
        assert ran[PLAIN.at(3)] == 1 and report(model).layers[-1].name == "lm_head"
        assert report(model).skipped["lm_head"].startswith("not rounded")


def test_optimize_rounds_tunes_and_reports_the_change(target, db):
    model = llama(mlp_bias=True).float().to(target.kind)
    torch.nn.init.normal_(model.get_submodule(DOWN).bias, std=0.02)
    ids, original = torch.arange(3, device=target.kind)[None], copy.deepcopy(model)
    with pytest.raises(InputError, match="trials"):
        optimize(model, ids, weights="int4:g128", db=db, trials=-1)
    assert torch.equal(model(ids).logits, original(ids).logits), "a failure must leave the model as it was"

    assert optimize(model, ids, weights="int4:g128", db=db, trials=1, strategy="replay-trace") is model
    found, layer = report(model), model.get_submodule(DOWN)
    unrounded = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    assert [each.name for each in found.layers] == [DOWN, *unrounded] and len(unrounded) == 7
    assert found.layers[0].changed and found.speedup > 0
    assert "keep their precision" in found.skipped["lm_head"]
    assert "K must be a multiple of 128" in found.skipped["model.layers.0.mlp.up_proj"]
    assert found.difference == pytest.approx(error(model(ids).logits, original(ids).logits.cpu()), rel=0.01)
    assert 1e-3 < found.difference < 0.1
    assert [
        each.kernel
        for each in metasched.coverage()
        if each.workload.out_dtype == "float32"
        and each.workload.weights
        and each.hits
        and each.device.startswith(target.kind)
    ] == [found.layers[0].choices[0].kernel]

    original.get_submodule(DOWN).weight.data = layer.weight.dequantize()
    assert error(model(ids).logits, original(ids).logits.cpu()) < 1e-3
