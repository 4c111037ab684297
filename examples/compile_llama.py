"""Compiles a Llama with the metasched backend, which tunes its products and fuses what gains.

The weights are random. On a GPU it has two layers of Llama-3-8B's sizes, and otherwise it is a miniature.
"""

import torch
from transformers import AutoModel, LlamaConfig

import metasched
import metasched.torch

if torch.cuda.is_available():
    device, dtype, budget = "cuda", torch.bfloat16, {"time": "20s"}
    config = LlamaConfig(intermediate_size=14336, num_key_value_heads=8, num_hidden_layers=2)
else:
    device, dtype, budget = "cpu", torch.float32, {"trials": 1}
    config = LlamaConfig(hidden_size=32, intermediate_size=32, num_attention_heads=2, num_hidden_layers=1)
with torch.device(device):
    model = AutoModel.from_config(config, dtype=dtype).eval()
    inputs = {"input_ids": torch.randint(config.vocab_size, (16, 1)), "use_cache": False}

with torch.no_grad():
    expected = model(**inputs).last_hidden_state.float()
    # After metasched.torch.optimize, which lays their weights in a row, Q, K and V could share a launch too.
    compiled = torch.compile(
        model, backend="metasched", options={"db": "tuning.db", "autotune": True, **budget}
    )
    found = compiled(**inputs).last_hidden_state.float()

error = float((found - expected).norm() / expected.norm())
assert error < (0.03 if device == "cuda" else 1e-5), error
print(f"the outputs differ from eager PyTorch's by {error:.1e} of their norm")
for each in metasched.coverage():
    print(f"{each.workload}: {each.kernel or 'PyTorch'}")
