"""GPT-2's forward pass with its output layer, on 2 x 1,024 tokens.

Its vocabulary of 50,257 makes ragged rows, on which cuBLAS is slow, so a vocabulary padded to 50,304 is timed
too. The weights are random. Without a GPU it runs a miniature.
"""

import copy

import torch
from model_timing import DEVICE, DTYPE, ON_GPU, race, tuned_copy
from torch import nn
from torch.nn import functional

LAYERS, HEADS, WIDTH, TOKENS, VOCABULARY = (12, 12, 768, 1024, 50257) if ON_GPU else (2, 2, 16, 8, 101)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.attention_out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class Gpt2(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.output = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        return self.output(self.blocks(self.words(tokens) + self.places.weight))


torch.manual_seed(0)
with torch.device(DEVICE):
    model, inputs = Gpt2().to(DTYPE), [torch.randint(VOCABULARY, (2, TOKENS))]
    padded = copy.deepcopy(model)
    padded.output = nn.Linear(WIDTH, -(-VOCABULARY // 64) * 64, bias=False, dtype=DTYPE)
seconds = race({"PyTorch": model, "PyTorch, padded": padded, "tuned": tuned_copy(model, inputs)}, inputs)
for name in ("PyTorch", "PyTorch, padded"):
    print(f"{seconds[name] / seconds['tuned']:.3f}x {name}")
