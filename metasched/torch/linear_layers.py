"""`tune_linear_layers`, which tunes and converts a model's layers, and measures nothing else."""

import os
from collections import Counter
from typing import Any

from metasched import dispatch
from metasched.errors import InputError
from metasched.torch.examples import Example
from metasched.torch.layers import convert, tuned_classes
from metasched.torch.searching import lasting_location, over, tune_all
from metasched.tuning.results import ManyResults
from metasched.workload import Matmul


def tune_linear_layers(
    model: Any,
    example_inputs: Any,
    db: str | os.PathLike[str] | None = None,
    *,
    tokens: range | None = None,
    **options: Any,
) -> ManyResults:
    """Runs the model on the inputs, tunes the linear layers that ran, and makes them use the result.

    Unlike `optimize`, it converts every layer, and each then asks `db` at any number of rows. `options` are
    those of `Tuner.tune_many`. With `tokens`, the layers are tuned for every number of rows in that range.
    With a bundle as `db`, nothing is tuned, and the layers use what it holds.
    """
    classes = {*tuned_classes(), *tuned_classes().values()}
    layers = [layer for layer in model.modules() if type(layer) in classes]
    if len(devices := {str(layer.weight.device) for layer in layers}) != 1:
        raise InputError(f"the model needs linear layers on one device, and has them on {sorted(devices)}")
    if tokens is not None and (not isinstance(tokens, range) or not tokens or tokens.step != 1):
        raise InputError(f"tokens is a range such as range(1, 4097), not {tokens!r}")
    example, location = Example(model, example_inputs), lasting_location(db if db is None else str(db))
    earlier = [(layer, type(layer), dict(vars(layer))) for layer in layers]
    try:
        for layer in layers:
            convert(layer, location)
        with dispatch.record() as counts, dispatch.quiet(), example.preserving():
            example.prepared()()
        wanted: Counter[Matmul] = Counter()
        for workload, count in counts.items():
            wanted.update(dict.fromkeys(over([tokens], workload) if tokens else [workload], count))
        return tune_all(wanted, devices.pop(), location, **options)
    except BaseException:
        for layer, original, attributes in earlier:
            layer.__class__, layer.__dict__ = original, attributes
        raise
