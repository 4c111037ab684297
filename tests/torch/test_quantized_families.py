"""Quantised models that differ from Llama: in their tensors' names, or in how they use their layers."""

import copy
import re

import pytest
import torch
import transformers
from checkpoints import rewrite_checkpoint
from safetensors.torch import load_file
from torch.nn import functional
from torch.testing import assert_close

import metasched
from metasched import InputError, PackedWeight
from metasched.torch import QuantizedExperts, QuantizedLinear, load_quantized, optimize

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 16, "num_key_value_heads": 2, "pad_token_id": 0}
VISION = SIZES | {"image_size": 16, "patch_size": 8}
MIXTRAL = TEXT | {"model_type": "mixtral", "num_local_experts": 2}
IDS = torch.arange(5)[None]


def model_of(name, **settings):
    torch.manual_seed(0)
    stock = getattr(transformers, name)
    return stock(stock.config_class(**settings)).eval()


def checkpoint(folder, model, layers):
    """Rounds the weights whose saved names match to fp8. Returns transformers' model of the same values."""
    model.save_pretrained(folder)
    state, packed = load_file(folder / "model.safetensors"), {}
    for key in [each for each in state if re.search(rf"({layers})\.weight$", each)]:
        packed |= {key: (state[key] * 64).to(torch.float8_e4m3fn), f"{key}_scale": torch.tensor([1 / 64])}
        state[key] = packed[key].float() / 64
    same = type(model).from_pretrained(None, config=copy.deepcopy(model.config), state_dict=state)
    rewrite_checkpoint(folder, state | packed, {"quant_method": "fp8"})
    return same


def decoded_state(model):
    state = {key: each for key, each in model.state_dict().items() if not key.endswith("packed_v1")}
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear):
            state[f"{name}.weight"] = module.weight.dequantize()
        for stack in ("gate_up", "down") if isinstance(module, QuantizedExperts) else ():
            weights = (module.weight(stack, each) for each in range(module.layer().experts))
            state[f"{name}.{stack}_proj"] = torch.stack([each.dequantize() for each in weights])
    return state


@pytest.mark.parametrize(
    ("name", "settings", "layers", "count"),
    [
        ("Gemma3ForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION}, "mlp.*_proj", 3),
        ("LlavaForConditionalGeneration", {"text_config": MIXTRAL, "vision_config": VISION}, "w[123]", 1),
        ("DogeForCausalLM", TEXT, "down_proj", 1),  # its `input_residual` is no scale of activations
        ("DebertaForMaskedLM", TEXT, "intermediate.dense", 1),  # its position embeddings only look unused
    ],
    ids=["renamed layers", "renamed experts", "doge", "deberta"],
)
def test_each_tensor_goes_where_transformers_puts_it(name, settings, layers, count, tmp_path):
    same = checkpoint(tmp_path, model_of(name, **copy.deepcopy(settings)), layers)
    model = load_quantized(tmp_path)
    assert sum(isinstance(each, QuantizedLinear | QuantizedExperts) for each in model.modules()) == count
    assert_close(decoded_state(model), dict(same.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "layers", "message"),
    [
        ("NomicBertForMaskedLM", "Wqkv", "Wqkv is quantised, but transformers splits, joins or permutes it"),
        ("LlamaForCausalLM", "embed_tokens", "embed_tokens is quantised, but .* is Embedding"),
    ],
)
def test_a_tensor_that_no_layer_can_hold_is_refused(name, layers, message, tmp_path):
    checkpoint(tmp_path, model_of(name, **TEXT), layers)
    with pytest.raises(InputError, match=message):
        load_quantized(tmp_path)


@torch.no_grad()
def test_a_model_may_multiply_by_a_weight_itself(tmp_path, caplog):
    same = checkpoint(tmp_path, model_of("MambaForCausalLM", **TEXT, time_step_rank=8), "dt_proj")
    model = load_quantized(tmp_path)
    assert isinstance(model.backbone.layers[0].mixer.dt_proj, QuantizedLinear)
    with torch.inference_mode():
        assert_close(model(IDS).logits, same(IDS).logits)
    assert "a decoded copy is kept" in caplog.text


@torch.no_grad()
def test_a_model_may_cast_to_a_weights_dtype(db):
    model = model_of("HunYuanMoEV1ForCausalLM", **TEXT, head_dim=16, num_experts=2)
    router, x = model.model.layers[0].mlp.gate, torch.randn(3, 32)
    before = router(x)
    optimize(router, weights="int8", db=db)
    assert_close(router(x), before, rtol=0.02, atol=0.01)
    assert isinstance(router.wg, QuantizedLinear) and not router.wg.decoded.numel()
    assert router.bfloat16().wg.weight.dtype is torch.bfloat16


def test_a_weight_acts_as_its_decoded_tensor():
    torch.manual_seed(0)
    first, second = (metasched.quantize(torch.randn(16, 32), "int4:g32") for _ in range(2))
    order, x = torch.randperm(32), torch.randn(3, 32, requires_grad=True)
    layer, dense = QuantizedLinear(first, order=order), first.dequantize()[:, order.argsort()]

    def uses(weight):
        found = (
            x.to(weight.device, weight.dtype) @ weight.T,
            weight @ x.T,
            functional.linear(x, weight=weight),
        )
        return *found, weight[2:4], weight.to(torch.float64), weight.view(-1), torch.cat([weight, x])

    torch.compiler.reset()
    assert_close(
        torch.compile(lambda: uses(layer.weight), fullgraph=True, backend="aot_eager")(), uses(dense)
    )
    with torch.inference_mode():
        assert_close(x.detach().sum(0).add_(layer.weight[0]), x.sum(0) + dense[0])
    assert_close(uses(layer.weight), uses(dense))
    assert_close(torch.autograd.grad(uses(layer.weight)[0].sum(), x)[0][0], dense.sum(0))
    assert isinstance(layer.weight.to("cpu"), PackedWeight)
    assert list(layer.state_dict()) == ["packed_v1", "order"]

    for change in (lambda weight: weight.div_(2), torch.nn.init.normal_, torch.relu_):
        with pytest.raises(InputError, match="cannot be changed in place"):
            change(layer.weight)
    layer = copy.deepcopy(layer)
    layer.load_state_dict(QuantizedLinear(second, order=torch.arange(32)).state_dict())
    assert_close(uses(layer.weight), uses(second.dequantize()))
