"""Tiny mixtures of experts."""

import torch
import transformers
from tiny_models import WIDTH

FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {"n_routed_experts": 4, "moe_intermediate_size": 16, "first_k_dense_replace": 0}
    | {"n_group": 1, "topk_group": 1, "q_lora_rank": 8, "kv_lora_rank": 8},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
}


def tiny(family, implementation="metasched", **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 2, "num_experts_per_tok": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": WIDTH}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | FAMILIES[family] | options)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for name, parameter in model.named_parameters():
        if ".experts." in name or "router" in name or ".gate." in name:
            torch.nn.init.normal_(parameter)  # so that the experts matter, and gates reach their clamp
    return model.eval()
