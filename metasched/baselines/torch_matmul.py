"""A whole workload on PyTorch's CPU operators, as a model would run it."""

import ctypes
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from metasched.workload import Matmul, Operand

# Each changes its first argument in place, which spares PyTorch even the allocations that a model makes.
_STEPS: dict[str, Callable[..., Any]] = {
    "bias": torch.Tensor.add_,
    "add": torch.Tensor.add_,
    "mul": torch.Tensor.mul_,
    "relu": torch.relu_,
    "silu": partial(torch.nn.functional.silu, inplace=True),
    "gelu": torch.ops.aten.gelu_.default,
    "gelu_tanh": partial(torch.ops.aten.gelu_.default, approximate="tanh"),
    "scale": lambda x, alpha, beta: x.mul_(alpha).add_(beta) if beta else x.mul_(alpha),
    "cast": lambda x, dtype: x.copy_(x.to(getattr(torch, dtype.name))),
}


def tensor_at(address: int, operand: Operand) -> Any:
    memory = (ctypes.c_char * operand.span_bytes).from_address(address)
    flat = torch.frombuffer(memory, dtype=getattr(torch, operand.dtype.name))
    return flat.as_strided(operand.shape, operand.steps)


def _unfused(workload: Matmul, tensors: Mapping[str, Any]) -> None:
    a, c = tensors["a"], tensors["c"]
    if workload.norm:
        a = torch.nn.functional.rms_norm(a, (workload.k,), tensors["norm"], workload.norm)
    torch.mm(a, tensors["b"].T, out=c)
    if workload.gate:
        _STEPS[workload.gate](c).mul_(a @ tensors["up"].T)


class TorchMatmul:
    name = "PyTorch"
    workspace_bytes = 0

    def __init__(self, workload: Matmul) -> None:
        self._workload = workload

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], object]:
        workload, steps = self._workload, list(self._workload.steps)
        tensors = {name: tensor_at(addresses[name], each) for name, each in workload.operands.items()}
        a, b = (tensors[name].mT if workload.transposed(name) else tensors[name] for name in "ab")
        c, batched = tensors["c"], workload.batch > 1
        if workload.fusions:
            calls = [partial(_unfused, workload, tensors)]
        elif steps and steps[0].op.name == "bias":  # as F.linear does
            calls = [
                partial(torch.baddbmm if batched else torch.addmm, tensors[steps.pop(0).op.name], a, b, out=c)
            ]
        else:
            calls = [partial(torch.bmm if batched else torch.mm, a, b, out=c)]
        for step in steps:
            arguments = [tensors[step.operand]] if step.operand else step.arguments
            calls.append(partial(_STEPS[step.op.name], c, *arguments))
        return calls[0] if len(calls) == 1 else lambda: [call() for call in calls]

    def close(self) -> None:
        """Holds nothing."""
