"""One decoding step of a Llama-3-8B-sized layer: 16 sequences, one new token each, 128 cached.

The weights are random. Without a GPU it runs a miniature.
"""

import torch
from model_timing import DEVICE, DTYPE, ON_GPU, race, tuned_copy
from torch import nn
from torch.nn import functional

SEQUENCES, CACHED = 16, 128
HEADS, KV_HEADS, HEAD_SIZE, INNER = (32, 8, 128, 14336) if ON_GPU else (4, 2, 16, 64)
WIDTH = HEADS * HEAD_SIZE


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE, bias=False)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate_up = nn.Linear(WIDTH, 2 * INNER, bias=False)
        self.down = nn.Linear(INNER, WIDTH, bias=False)
        angles = CACHED * 500_000.0 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()]))
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()]))
        for name in ("keys", "values"):
            self.register_buffer(name, torch.randn(SEQUENCES, KV_HEADS, CACHED + 1, HEAD_SIZE))

    def forward(self, x):
        heads = self.qkv(self.attention_norm(x)).view(SEQUENCES, -1, HEAD_SIZE)
        qk, v = heads.split([HEADS + KV_HEADS, KV_HEADS], 1)
        q, k = torch.addcmul(qk * self.cos, qk.roll(HEAD_SIZE // 2, -1), self.sin).split([HEADS, KV_HEADS], 1)
        self.keys[:, :, -1], self.values[:, :, -1] = k, v
        # The heads that share a key head act as that many queries.
        q = q.view(SEQUENCES, KV_HEADS, -1, HEAD_SIZE)
        attended = functional.scaled_dot_product_attention(q, self.keys, self.values)
        x = x + self.attention_out(attended.reshape(SEQUENCES, WIDTH))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


torch.manual_seed(0)
with torch.device(DEVICE):
    # Small inputs, so that the residual does not hide the layer's own errors.
    layer, inputs = DecoderLayer().to(DTYPE), [0.02 * torch.randn(SEQUENCES, WIDTH, dtype=DTYPE)]
seconds = race({"PyTorch": layer, "tuned": tuned_copy(layer, inputs)}, inputs)
print(f"{seconds['PyTorch'] / seconds['tuned']:.3f}x")
