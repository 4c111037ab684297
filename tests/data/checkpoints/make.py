"""Writes the quantised layers beside this file, each with its format's own library.

Each file holds one or two layers of a tiny Llama, the library's `quantization_config`, and
`<layer>.expected`: `probe(K)` times the weights as that library reads them back. The files came from the CPU
code of auto-gptq 0.7.1, gptqmodel 7.7.0, autoawq 0.2.9, compressed-tensors 0.21.0, transformers 5.27.1 and
nvidia-modelopt 0.49.0. Name writers as arguments to run only those.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import save_file

DOWN, UP = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.up_proj"
N, K = 32, 256


def probe(k):
    return torch.arange(3.0 * k).view(3, k).square().mul(0.37).sin()


def weight_of(n, k):
    """Groups differ in size and in centre, so that a wrong scale or zero point shows."""
    sizes, centres = (torch.rand(n, k // 32).repeat_interleave(32, 1) for _ in range(2))
    return (torch.randn(n, k) + 2 * centres - 1) * (sizes + 0.2) * 0.05


def save(name, scheme, layers, hidden=N):
    tensors = {}
    for module, (stored, weight) in layers.items():
        tensors |= {f"{module}.{key}": value.detach().clone().contiguous() for key, value in stored.items()}
        tensors[f"{module}.expected"] = probe(weight.shape[1]) @ weight.float().T
    about = {"quantization_config": json.dumps(scheme), "hidden_size": str(hidden)}
    save_file(tensors, Path(__file__).with_name(f"{name}.safetensors"), about)


def affine(group, shuffled=False):
    """A layer, each column's group, and each group's scale and zero point."""
    layer = torch.nn.Linear(K, N, bias=False)
    layer.weight.data = weight_of(N, K)
    group_of = (torch.randperm(K) if shuffled else torch.arange(K)).int() // group
    grouped = layer.weight.data[:, group_of.argsort()].view(N, -1, group)
    scales = (grouped.amax(2) - grouped.amin(2)) / 13
    return layer.half(), group_of, scales.half().float(), (-grouped.amin(2) / scales).round() + 1


def auto_gptq():
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    for name, group in (("autogptq-g128", 128), ("autogptq-by-row", -1)):
        layer, group_of, scales, zeros = affine(group if group > 0 else K)
        packed = QuantLinear(4, group, K, N, bias=True)
        packed.pack(layer, scales, zeros, group_of)
        packed.autogptq_cuda_available = False
        scheme = transformers.GPTQConfig(4, group_size=group, sym=False).to_dict()
        save(name, scheme, {DOWN: (packed.state_dict(), packed(torch.eye(K).half()).T)})


def gptqmodel():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for name, version in (("gptqmodel-v1-act-order", "gptq"), ("gptqmodel-v2-act-order", "gptq_v2")):
        layer, group_of, scales, zeros = affine(64, shuffled=True)
        layer.weight.data[2:4] = layer.weight.data[2:4].abs() / 2
        zeros[2:4] = 0  # version 1 has no plain way to store these
        packed = TorchLinear(4, 64, sym=False, desc_act=True, in_features=K, out_features=N)
        packed.pack_original(layer, scales, zeros, group_of)
        weight = packed.dequantize_weight().T
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, SimpleNamespace(bits=4, pack_dtype=torch.int32))
        scheme = transformers.GPTQConfig(4, group_size=64, desc_act=True, sym=False, format=version).to_dict()
        save(name, scheme, {DOWN: (packed.state_dict(), weight)})


def autoawq():
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer, _, scales, zeros = affine(128)
    packed = WQLinear_GEMM.from_linear(
        layer, 4, 128, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 128).T
    scheme = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    save("autoawq", scheme, {DOWN: (packed.state_dict(), weight)})


def compressed_tensors():
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    sizes = {"vocab_size": 16, "hidden_size": N, "intermediate_size": K, "num_attention_heads": 2}
    for preset in ("W4A16", "W4A16_ASYM", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4A16"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, num_hidden_layers=1)
        ).bfloat16()
        names = [DOWN, UP] if preset == "FP8_BLOCK" else [DOWN]
        group = quantization.preset_name_to_scheme(preset, names)
        quantization.apply_quantization_config(
            model, quantization.QuantizationConfig(config_groups={"0": group})
        )
        for layer in map(model.get_submodule, names):
            layer.weight.data = weight = weight_of(*layer.weight.shape).bfloat16()
            down, across = layer.weight_scale.shape
            blocks, overall = weight.view(down, len(weight) // down, across, -1), None
            if hasattr(layer, "weight_global_scale"):
                overall = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
                layer.input_global_scale.data.fill_(3)
            scales, zeros = calculate_qparams(
                blocks.amin((1, 3)), blocks.amax((1, 3)), group.weights, overall
            )
            layer.weight_scale.data = scales.bfloat16()
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.data = zeros
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        stored = {name: dict(model.get_submodule(name).state_dict()) for name in names}
        scheme = compressor.quantization_config.model_dump(mode="json")
        compressor.decompress_model(model)
        layers = {name: (stored[name], model.get_submodule(name).weight.data) for name in names}
        save(f"compressed-tensors-{preset.lower()}", scheme, layers)


def block_fp8():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())
    weight = weight_of(128, K) * torch.linspace(0.5, 2, K)
    stored = Fp8Quantize(quantizer).convert({"layer.weight": weight})
    stored = {key.removeprefix("layer."): value for key, value in stored.items()}
    weight = Fp8Dequantize(quantizer)._dequantize_one(stored["weight"], stored["weight_scale_inv"])
    save("transformers-fp8", quantizer.quantization_config.to_dict(), {DOWN: (stored, weight)}, hidden=128)


def modelopt():
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes, scales, overall = NVFP4QTensor.quantize(weight_of(N, K), 16)
    weight = codes.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})
    stored = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": overall}
    scheme = convert_hf_quant_config_format({"quantization": {"quant_algo": "NVFP4", "group_size": 16}})
    save("modelopt-nvfp4", scheme, {DOWN: (stored | {"input_scale": torch.tensor(3.0)}, weight)})


if __name__ == "__main__":
    for writer in (auto_gptq, gptqmodel, autoawq, compressed_tensors, block_fp8, modelopt):
        if writer.__name__ in sys.argv[1:] or not sys.argv[1:]:
            torch.manual_seed(0)
            writer()
