"""Tuned kernels in PyTorch models."""

from collections.abc import Sequence
from typing import Any

import torch

from metasched.database.store import Location
from metasched.dispatch import quiet, record
from metasched.dispatch.torch_op import operator as matmul
from metasched.errors import InputError
from metasched.tuning.results import ManyResults
from metasched.tuning.tuner import Tuner

__all__ = ["TunedLinear", "matmul", "tune_linear_layers"]


class TunedLinear(torch.nn.Linear):  # type: ignore[misc]
    """A `Linear` whose product is `metasched.matmul`."""

    db: str | None = None

    def forward(self, x: Any) -> Any:
        if torch.is_autocast_enabled(x.device.type):
            return super().forward(x)  # it multiplies in another dtype than the one that was tuned
        product = matmul(x, self.weight.T, self.db)
        return product if self.bias is None else product + self.bias


def tune_linear_layers(
    model: Any, example_inputs: Sequence[Any], db: Location = None, **options: Any
) -> ManyResults:
    """Runs the model on the inputs, tunes the linear layers that ran, and makes them use the result.

    The layers change class in place, so parameters, hooks and the state dict stay. `options` are those of
    `Tuner.tune_many`.
    """
    layers = [layer for layer in model.modules() if type(layer) in (torch.nn.Linear, TunedLinear)]
    if len(devices := {str(layer.weight.device) for layer in layers}) != 1:
        raise InputError(f"the model needs linear layers on one device, and has them on {sorted(devices)}")
    classes = [type(layer) for layer in layers]
    # Running the model must not move its batch-norm statistics.
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        for layer in layers:
            layer.__class__, layer.db = TunedLinear, None if db is None else str(db)
        with record() as counts, quiet(), torch.no_grad():
            try:
                model(*([example_inputs] if isinstance(example_inputs, torch.Tensor) else example_inputs))
            finally:
                for buffer, saved in buffers:
                    buffer.copy_(saved)
        with Tuner(devices.pop(), db) as tuner:
            return tuner.tune_many(counts, **options)
    except BaseException:
        for layer, original in zip(layers, classes, strict=True):
            layer.__class__ = original
        raise
