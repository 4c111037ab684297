"""Models' configs, checked against the models that transformers builds and runs."""

import json
import os
import threading
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from processes import run

from metasched import Experts, GroupedMatmul, InputError, Matmul, read_shapes
from metasched.shape_files import count_workloads, models
from metasched.shape_files.models import building, families
from metasched.workload import workload_from_description

SMALL = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 32}
LLAMA = SMALL | {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 100}
LLAMA |= {"dtype": "bfloat16"}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
MIXTRAL = LLAMA | EXPERTS | {"model_type": "mixtral", "num_local_experts": 8}
DEEPSEEK = LLAMA | EXPERTS | {"model_type": "deepseek_v3", "n_routed_experts": 8, "first_k_dense_replace": 1}
DEEPSEEK |= {"q_lora_rank": 128, "kv_lora_rank": 128, "num_key_value_heads": 4, "n_group": 1, "topk_group": 1}
VISION = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}


@pytest.fixture
def read(tmp_path):
    def read(config, tokens=(1,), **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_shapes(tmp_path, tokens=tokens, **options)

    return read


def table(rows):
    return {(row.group, str(row.workload)): row.count for row in rows}


@pytest.mark.parametrize("kind", [*families.LLAMA_LIKE, *families.BERT_LIKE, "gpt2"])
def test_built_in_families_agree_with_transformers(kind, read, monkeypatch):
    sparse = SMALL | {"model_type": kind, "pad_token_id": 0}
    if kind == "gpt2":
        sparse = {"model_type": kind, "n_embd": 96, "n_layer": 2, "vocab_size": 100}
    full = sparse | {"num_key_value_heads": 4, "head_dim": 16, "attention_bias": True, "mlp_bias": True}
    if kind in families.BERT_LIKE:
        full |= {"architectures": [transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[kind]].__name__]}
        sparse = full

    def outcomes():
        for config, options in ((sparse, {}), (full, {"layers": "separate"}), (full, {"tp": 8})):
            try:
                yield table(row for row in read(config, **options) if "pooler" not in row.group)
            except InputError as error:
                yield str(error)

    with monkeypatch.context() as patch:
        patch.setattr(building, "find_spec", lambda _: None)
        built_in = list(outcomes())
    monkeypatch.setattr(models, "read_family", lambda config: building.built_model(config, ""))
    assert built_in == list(outcomes())
    assert [type(each) for each in built_in] == [dict, dict, dict if kind in families.LLAMA_LIKE else str]


def test_without_the_extra_nothing_is_guessed(read, monkeypatch):
    monkeypatch.setattr(building, "find_spec", lambda _: None)
    for config, cause in (
        (MIXTRAL, "'mixtral' is not built in"),
        ({"model_type": "llama"}, "no hidden_size"),
    ):
        with pytest.raises(InputError, match=f"{cause}; install the transformers extra"):
            read(config)


def test_separate_layers_are_those_that_the_model_runs(read):
    model, ran = (
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**LLAMA)),
        Counter(),
    )
    for layer in (each for each in model.modules() if isinstance(each, torch.nn.Linear)):
        layer.register_forward_hook(
            lambda _, x, y: ran.update([Matmul(3, y.shape[-1], x[0].shape[-1], dtype="bf16", layout="nt")])
        )
    model(torch.zeros(1, 3, dtype=torch.long))
    assert count_workloads(read(LLAMA, [3], layers="separate")) == ran


@pytest.mark.parametrize(
    "config",
    [
        MIXTRAL,
        DEEPSEEK,
        DEEPSEEK | {"model_type": "deepseek_v4", "num_key_value_heads": 1},
        MIXTRAL | {"model_type": "gpt_oss"},
        MIXTRAL | {"model_type": "llama4_text", "intermediate_size_mlp": 64},
        {"model_type": "qwen3_vl_moe", "text_config": MIXTRAL | {"model_type": "qwen3_vl_moe_text"}}
        | {"vision_config": VISION},
        {"model_type": "t5", "d_model": 32, "d_ff": 48, "num_layers": 2},
    ],
    ids=lambda config: config["model_type"],
)
@pytest.mark.parametrize("layers", ["fused", "separate"])
def test_the_weights_add_up_to_the_models(config, layers, read):
    from metasched.shape_files.models.meta_device import build

    parameters = build(config).named_parameters(remove_duplicate=False)
    others = ("embed", "bias", "visual", "shared.")
    weights = sum(p.numel() for name, p in parameters if p.ndim > 1 and not any(w in name for w in others))
    rows = read(config, [64], layers=layers)
    assert sum(row.count * weights_in(row.workload) for row in rows) == weights


def weights_in(workload):
    if isinstance(workload, Matmul):
        return workload.batch * workload.n * workload.k
    return workload.group_count * sum(each.n * each.k for each in workload.products)


def test_experts_have_their_models_gate_and_format(read, caplog):
    def experts(config, **options):
        return [row.workload for row in read(config, [3], **options) if row.group.startswith("experts")]

    layer = Experts(3, 256, 384, 8, 2, "bf16")
    gpt_oss = replace(layer, activation="gpt-oss", interleaved=True, bias=True)
    assert experts(MIXTRAL, routing="skew:1", epilogue="relu") == [replace(layer, routing="skew:1")]
    assert experts(MIXTRAL | {"model_type": "gpt_oss"}) == [replace(gpt_oss, layout="nn")]
    assert experts(MIXTRAL | {"model_type": "gpt_oss"}, weights="mxfp4") == [
        replace(gpt_oss, weights="mxfp4")
    ]
    blocks = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    assert experts(MIXTRAL | blocks) == [replace(layer, weights="fp8:b128", scaling="block")]
    assert "no kernel has" not in caplog.text
    assert experts(MIXTRAL | {"hidden_act": "relu"}) == [
        GroupedMatmul(6, n, k, 8, "bf16") for n, k in ((768, 256), (256, 384))
    ]
    assert "no kernel has these experts' gate" in caplog.text


def test_experts_latent_attention_and_tensor_parallelism(read, caplog):
    assert table(read(DEEPSEEK | {"num_nextn_predict_layers": 1}, [10], tp=2)) == {
        ("self_attn.qkv_a", "10x320x256 bf16 nt"): 2,
        ("self_attn.q_b_proj", "10x384x128 bf16 nt"): 2,
        ("self_attn.kv_b_proj", "10x512x128 bf16 nt"): 2,
        ("attention_out", "10x256x256 bf16 nt"): 2,
        ("gate_up", "10x384x256 bf16 nt"): 1,
        ("down", "10x256x192 bf16 nt"): 1,
        ("mlp.gate", "10x8x256 bf16 nt"): 1,
        ("experts", "experts 10x256x64 experts=8 top_k=2 bf16 nt silu"): 1,
        ("mlp.shared_experts.gate_up", "10x128x256 bf16 nt"): 1,
        ("mlp.shared_experts.down_proj", "10x256x64 bf16 nt"): 1,
        ("lm_head", "10x50x256 bf16 nt"): 1,
    }
    for said in ("uniform routing", "left out: the layers that predict further", "whole on every device"):
        assert said in caplog.text


def test_heads_are_copied_but_never_cut(read):
    assert table(read(LLAMA, tp=4))["qkv", "1x192x256 bf16 nt"] == 2
    with pytest.raises(InputError, match="--tp 8 does not divide the 4 heads"):
        read(LLAMA, tp=8)


def test_ranges_of_tokens(read):
    rows = table(read(MIXTRAL, [range(1, 65)]))
    assert ("qkv", "1..64x512x256 bf16 nt") in rows
    assert rows["experts", "experts 1..64x256x384 experts=8 top_k=2 bf16 nt silu"] == 2


def test_a_sparse_multimodal_config_gets_its_classes_defaults(read, caplog):
    text = SMALL | {"model_type": "gemma3_text", "num_attention_heads": 8}
    rows = table(read({"model_type": "gemma3", "text_config": text, "vision_config": {}}))
    assert {("qkv", "1x4096x256 f32 nt"), ("lm_head", "1x262208x256 f32 nt")} <= rows.keys()
    assert "left out: vision_config" in caplog.text


def test_a_language_model_that_was_saved_with_a_multimodal_config(read):
    text = MIXTRAL | {"model_type": "llama4_text"}
    outer = {"model_type": "llama4", "architectures": ["Llama4ForCausalLM"], "text_config": text}
    assert read(outer) == read(text)


def compressed(weights, inputs=None, **others):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"a": group},
        "ignore": ["lm_head"],
    } | others


FP8 = {"type": "float", "num_bits": 8}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "awq", "bits": "4", "group_size": 64.0}, {"weights": "int4:g64"}),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, {"weights": "int8"}),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, {"dtype": "fp8", "scaling": "block"}),
        ({"quant_method": "fp8", "activation_scheme": "static"}, {"dtype": "fp8"}),
        ({"quant_method": "fbgemm_fp8"}, {"dtype": "fp8", "scaling": "row"}),
        ({"quant_algo": "NVFP4"}, {"weights": "nvfp4"}),
        (compressed({"type": "int", "num_bits": 4, "group_size": 32}), {"weights": "int4:g32"}),
        (compressed(FP8 | {"strategy": "channel"}, FP8), {"dtype": "fp8", "scaling": "row"}),
        (compressed(FP8 | {"strategy": "block", "block_structure": [128, 128]}), {"weights": "fp8:b128"}),
    ],
)
def test_quantization_chooses_the_format(settings, expected, read):
    rows = {row.group: row.workload for row in read(LLAMA | {"quantization_config": settings})}
    assert rows["down"] == Matmul(1, 256, 384, **{"dtype": "bf16", "layout": "nt"} | expected)
    assert rows["lm_head"] == Matmul(1, 100, 256, dtype="bf16", layout="nt")


@pytest.mark.parametrize(
    "pattern", ["model.layers.1.self_attn", "model.layers.1.self*", r"re:.*\.1\.self_attn\..*_proj$"]
)
def test_listed_layers_are_left_alone(pattern, read):
    settings = {"quant_method": "awq", "modules_to_not_convert": [pattern, "v_proj", "gate"]}
    rows = read(LLAMA | {"num_hidden_layers": 12, "quantization_config": settings})
    assert {(row.group, row.workload.n, bool(row.workload.weights)): row.count for row in rows} == {
        ("qkv", 384, True): 11,
        ("self_attn.v_proj", 128, False): 11,
        ("qkv", 512, False): 1,
        ("attention_out", 256, True): 11,
        ("attention_out", 256, False): 1,
        ("gate_up", 768, True): 12,
        ("down", 256, True): 12,
        ("lm_head", 100, False): 1,
    }


def test_lists_name_layers_as_the_checkpoint_does(read, tmp_path):
    listed = {"model.layers.1.block_sparse_moe.experts.0.w2": {"quant_algo": "NVFP4"}}
    beside = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(beside))
    assert {key: count for key, count in table(read(MIXTRAL)).items() if key[0] == "experts"} == {
        ("experts", f"experts 1x256x384 experts=8 top_k=2 bf16 nt silu{form}"): 1
        for form in ("", " weights=nvfp4")
    }


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, "gptq with 3 bits"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"fp8 in blocks of \[64, 64\]"),
        ({"quant_algo": "MXFP8"}, "MXFP8"),
        (compressed({"num_bits": 8}, {"num_bits": 8}), "int8 weights by tensor and int8 activations"),
        ({"quant_method": "compressed-tensors"}, "config_groups"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x.y": {"quant_algo": "FP8"}}}, "none of"),
    ],
)
def test_a_scheme_that_we_lack_is_an_error_by_name(settings, name, read):
    with pytest.raises(InputError, match=name):
        read(LLAMA | {"quantization_config": settings})


def test_a_repositorys_code_never_runs(read, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    with pytest.raises(InputError, match="does not know the model type 'own'"):
        read(MIXTRAL | own | {"model_type": "own"})
    renamed = MIXTRAL | own | {"model_type": "own", "architectures": ["MixtralForCausalLM"]}
    assert read(renamed | {"attn_implementation": "someone/kernels"}) == read(MIXTRAL)
    assert not (tmp_path / "ran").exists()


def test_the_command_line_reads_a_model_on_the_hub(read, tmp_path):
    asked, config = set(), json.dumps(MIXTRAL).encode()

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.add(self.path.rpartition("/")[2])
            found = self.path.endswith("/config.json")
            self.send_response(200 if found else 404)
            headers = {"ETag": '"1"'} if found else {"X-Error-Code": "EntryNotFound"}
            for name, value in (headers | {"X-Repo-Commit": "a" * 40, "Content-Length": len(config)}).items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(config)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
        }
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        done = run("shapes", "some/model", "--tokens", "1,5..9", "--json", env=environment)
        hub.shutdown()
    found = {workload_from_description(each["workload"]): each["count"] for each in json.loads(done.stdout)}
    assert found == count_workloads(read(MIXTRAL, [1, range(5, 10)]))
    assert "note: experts (2 of 8)" in done.stderr
    assert all(name.endswith("config.json") for name in asked)
