"""Tuned kernels in PyTorch models."""

from importlib.metadata import entry_points

from metasched.dispatch.torch_op import operator as matmul
from metasched.torch.inductor import backend
from metasched.torch.layers import TunedLinear
from metasched.torch.linear_layers import tune_linear_layers
from metasched.torch.optimizing import optimize, report, restore
from metasched.torch.quantized import QuantizedExperts, QuantizedLinear, load_quantized
from metasched.torch.reports import Report

__all__ = [
    "QuantizedExperts",
    "QuantizedLinear",
    "Report",
    "TunedLinear",
    "backend",
    "load_quantized",
    "matmul",
    "optimize",
    "report",
    "restore",
    "tune_linear_layers",
]

# Where the package is installed, PyTorch finds the backend by itself, and Dynamo need not be imported yet.
if not entry_points(group="torch_dynamo_backends", name="metasched"):
    from torch._dynamo import register_backend

    register_backend(backend, name="metasched")
