"""Linear layers whose product is `metasched.matmul`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from metasched import dispatch
from metasched.dispatch.torch_routing import linear
from metasched.errors import InputError
from metasched.hardware import resolve_target
from metasched.paths import default_database, is_bundle
from metasched.sources.opening import Db, open_source
from metasched.tuning.results import ManyResults, TuneResult
from metasched.workload import Matmul
from metasched.workload.derived import buckets


class TunedLinear(torch.nn.Linear):  # type: ignore[misc]
    """A `Linear` whose product is `metasched.matmul`."""

    db: str | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not torch.jit.is_scripting():  # TorchScript compiles nothing under this condition
            return linear(x, self.weight, self.bias, self.db)
        return torch.nn.functional.linear(x, self.weight, self.bias)


def tune_linear_layers(
    model: Any,
    example_inputs: Sequence[Any],
    db: str | os.PathLike[str] | None = None,
    *,
    tokens: range | None = None,
    **options: Any,
) -> ManyResults:
    """Runs the model on the inputs, tunes the linear layers that ran, and makes them use the result.

    The layers change class in place, so parameters, hooks and the state dict stay. `options` are those of
    `Tuner.tune_many`. With `tokens`, the layers are tuned for every number of input rows in that range.
    With a bundle as `db`, nothing is tuned, and the layers use what it holds.
    """
    layers = [layer for layer in model.modules() if type(layer) in (torch.nn.Linear, TunedLinear)]
    if len(devices := {str(layer.weight.device) for layer in layers}) != 1:
        raise InputError(f"the model needs linear layers on one device, and has them on {sorted(devices)}")
    if tokens is not None and (not isinstance(tokens, range) or not tokens or tokens.step != 1):
        raise InputError(f"tokens is a range such as range(1, 4097), not {tokens!r}")
    classes = [type(layer) for layer in layers]
    # Running the model must not move its batch-norm statistics.
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        for layer in layers:
            layer.__class__, layer.db = TunedLinear, None if db is None else str(db)
        with dispatch.record() as counts, dispatch.quiet(), torch.no_grad():
            try:
                model(*([example_inputs] if isinstance(example_inputs, torch.Tensor) else example_inputs))
            finally:
                for buffer, saved in buffers:
                    buffer.copy_(saved)
        wanted = counts if tokens is None else _over(tokens, counts)
        if is_bundle(db or default_database()):
            return _already_tuned(wanted, devices.pop(), db)
        from metasched.tuning.tuner import Tuner

        with Tuner(devices.pop(), db) as tuner:
            return tuner.tune_many(wanted, **options)
    except BaseException:
        for layer, original in zip(layers, classes, strict=True):
            layer.__class__ = original
        raise


def _over(tokens: range, counts: Mapping[Matmul, int]) -> Counter[Matmul]:
    ranged: Counter[Matmul] = Counter()
    for workload, count in counts.items():
        tall = workload.batch == 1 and not workload.transposed("a")
        for each in buckets(replace(workload, min_m=tokens[0], m=tokens[-1])) if tall else [workload]:
            ranged[each] += count
    return ranged


def _already_tuned(counts: Mapping[Any, int], device: str, db: Db) -> ManyResults:
    source, target, results = open_source(db), resolve_target(device), {}
    for workload in counts:
        for found in source.find(target, workload):
            trials = found.race.trials if found.race else 0
            results[workload] = TuneResult(workload, target, found.best, found.race, trials, 0, "trials", 0.0)
    reason = source.why_not(target) or f"{source.name} does not hold it"
    return ManyResults(dict(counts), results, {each: reason for each in counts if each not in results}, 0.0)
