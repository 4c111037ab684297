"""`optimize` for a model that has or is to get packed weights: its layers, its experts, and the rest."""

from dataclasses import replace
from statistics import median
from time import monotonic
from typing import Any

from metasched.errors import InputError
from metasched.torch.examples import Example, difference
from metasched.torch.expert_ops import described
from metasched.torch.expert_tuning import experts_in, has_tunable_experts, restore_experts, with_experts
from metasched.torch.experts import layer_of
from metasched.torch.layer_tuning import optimize_layers
from metasched.torch.layers import find_layers
from metasched.torch.quantized.experts import QuantizedExperts, packed_layer, round_experts
from metasched.torch.quantized.layer import QuantizedLinear
from metasched.torch.quantized.rounding import optimize_quantized
from metasched.torch.reports import Report
from metasched.torch.request import Request
from metasched.workload import Experts
from metasched.workload.formats import format_of
from metasched.workload.quantized import ROUNDED_WITH

_TIMED_RUNS = 5
_SHARE_FOR_PACKED = 0.75  # of the time, where other layers remain, such as the output layer


def _round(model: Any, weights: str, db: str | None) -> dict[str, str]:
    """Returns why some experts keep their precision, by their names."""
    skipped = {}
    for name, module in experts_in(model).items():
        if not isinstance(module, QuantizedExperts) and isinstance(layer := layer_of(module, 1), Experts):
            try:
                rounded = packed_layer(layer, weights)
            except InputError as error:
                skipped[name] = f"not rounded: {error}"
            else:
                round_experts(module, rounded, db)
    return skipped


def _round_inputs(model: Any, scaling: str) -> bool:
    """Returns whether any experts have weights that go with this scaling."""
    packed = (each for each in model.modules() if isinstance(each, QuantizedExperts))
    suited = [each for each in packed if each.layer().weights == ROUNDED_WITH[scaling]]
    for module in suited:
        module.description = described(replace(module.layer(), scaling=scaling))
    return bool(suited)


def _scaling_of_others(model: Any, weights: str | None, scaling: str | None) -> str | None:
    """None if only experts could take it, which is no mistake."""
    formats = {each.format for each in model.modules() if isinstance(each, QuantizedLinear)}
    formats |= {format_of(weights).name} if weights and find_layers(model)[0] else set()
    return None if scaling in ROUNDED_WITH and ROUNDED_WITH[scaling] not in formats else scaling


def _packed_parts(model: Any, weights: str | None, scaling: str | None, request: Request) -> Report:
    if not has_tunable_experts(model):
        return optimize_quantized(model, weights, scaling, request)
    halfway, dense_scaling = (monotonic() + request.deadline) / 2, _scaling_of_others(model, weights, scaling)
    report = optimize_quantized(model, weights, dense_scaling, replace(request, deadline=halfway))
    restore_experts(model)
    skipped = _round(model, weights, request.db) if weights else {}
    if scaling and not _round_inputs(model, scaling) and not dense_scaling:
        raise InputError(f"scaling {scaling} is for layers with {ROUNDED_WITH[scaling]} weights; found none")
    report = with_experts(report, model, request)
    return replace(report, skipped={**report.skipped, **skipped})


def _measured(example: Example, timed: bool) -> tuple[list[Any], float | None]:
    with example.preserving():
        outputs = example.outputs()
        seconds = median(example.seconds() for _ in range(_TIMED_RUNS)) if timed else None
    return outputs.first or outputs.last, seconds


def optimize_rounded(
    model: Any, weights: str | None, scaling: str | None, request: Request, end: float
) -> Report:
    """Layers that keep their precision are then optimised as any model's, until `end`."""
    start, example = monotonic(), request.example
    expected, before = _measured(example, request.timed) if example else ([], None)
    share = _SHARE_FOR_PACKED if find_layers(model)[0] else 1
    deadline = start + share * (request.deadline - start)
    report = _packed_parts(model, weights, scaling, replace(request, deadline=deadline))
    if find_layers(model)[0]:
        others = optimize_layers(model, request, end - monotonic())
        served = {each.name for each in report.layers}
        skipped = {name: why for name, why in others.skipped.items() if name not in served}
        skipped.update(report.skipped)
        report = replace(report, layers=(*report.layers, *others.layers), skipped=skipped)
    if example:
        found, after = _measured(example, request.timed)
        speedup = before / after if before and after else None
        report = replace(
            report, seconds_before=before, speedup=speedup, difference=difference(expected, found)
        )
    return report
