"""A linear layer with its bias and activation in one kernel, called on torch tensors."""

import torch

import metasched

device = "cuda" if torch.cuda.is_available() else "cpu"
layer = torch.nn.Linear(256, 512, device=device)
x = torch.randn(64, 256, device=device)

# `nt`: the weight is stored as [N, K].
workload = metasched.Matmul(64, 512, 256, dtype=x.dtype, layout="nt", epilogue="bias+gelu")
metasched.tune(workload, target=device, trials=4, db="tuning.db")
kernel = metasched.load(workload, target=device, db="tuning.db")

with torch.no_grad():
    torch.testing.assert_close(kernel(x, layer.weight, bias=layer.bias), torch.nn.functional.gelu(layer(x)))
print(kernel)
