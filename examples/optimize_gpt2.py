"""Makes GPT-2's `generate` faster in one line, prints the report, and undoes it.

python examples/optimize_gpt2.py [distilbert/distilgpt2]

Without a model's name or folder, it runs a miniature with random weights.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, GPT2Config

import metasched.torch

torch.manual_seed(0)
if sys.argv[1:]:
    model, budget = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32), {"time": "2m"}
else:
    config = GPT2Config(
        vocab_size=64, n_embd=64, n_inner=64, n_layer=2, n_head=2, eos_token_id=0, bos_token_id=0
    )
    model, budget = AutoModelForCausalLM.from_config(config), {"trials": 1, "tokens": [1]}
model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
prompt = torch.tensor([[40, 12, 7, 33]], device=model.device)


def generate():
    return model.generate(prompt, max_new_tokens=8, min_new_tokens=8, do_sample=False, pad_token_id=0)


expected = generate()
metasched.torch.optimize(model, generate, db="tuning.db", **budget)
print(metasched.torch.report(model))
assert torch.equal(generate(), expected)
metasched.torch.restore(model)
