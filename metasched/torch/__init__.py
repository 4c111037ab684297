"""Tuned kernels in PyTorch models."""

from metasched.dispatch.torch_op import operator as matmul
from metasched.torch.layers import TunedLinear, tune_linear_layers

__all__ = ["TunedLinear", "matmul", "tune_linear_layers"]
