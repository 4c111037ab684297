"""`optimize`: surveys a model, tunes its products, and keeps the changes that make it faster."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic
from typing import Any

import torch

from metasched.durations import parse_seconds
from metasched.errors import InputError
from metasched.torch.examples import Example
from metasched.torch.expert_tuning import has_tunable_experts, restore_experts, resume_experts, with_experts
from metasched.torch.layer_tuning import DB_TAG, SHARE_FOR_SEARCH, optimize_layers
from metasched.torch.layers import revert
from metasched.torch.norm_layers import revert_norm
from metasched.torch.norm_tuning import optimize_norms
from metasched.torch.quantized.layer import QuantizedLinear
from metasched.torch.reports import Report
from metasched.torch.request import Request
from metasched.torch.rounded_models import optimize_rounded
from metasched.torch.searching import Tokens, lasting_location, token_ranges

_REPORT = "_metasched_report"

log = logging.getLogger("metasched")


def optimize(
    model: Any,
    example_inputs: Any = None,
    *,
    tokens: Tokens | None = None,
    time: float | str | None = None,
    db: str | os.PathLike[str] | None = None,
    backward: bool = False,
    measure: bool = True,
    weights: str | None = None,
    scaling: str | None = None,
    **options: Any,
) -> Any:
    """Makes the model's `Linear` and `Conv1D` layers run tuned kernels where that is faster, and returns it.

    `example_inputs` is a tensor, a tuple, a dict, or a function that runs the model; it is run many times.
    Without it, what `db` holds is applied and nothing is tuned. `tokens` gives the numbers of input rows to
    tune for, as values or a range, in place of the example's. `backward` includes the gradients' products.
    With `measure=False` nothing is timed, and every kernel that won its search is used. `options` are those
    of `Tuner.tune_many`. The model is changed in place: see `report` and `restore`.

    `weights` names a format to which the layers are rounded for good. With `scaling`, `row` or `block`,
    layers with fp8 weights round their inputs to fp8.
    """
    start, seconds = monotonic(), parse_seconds("time", time)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"optimize takes a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(getattr(model, "_orig_mod", None), torch.nn.Module):
        raise InputError("this model is compiled already; call optimize first, and torch.compile after it")
    location, rows = lasting_location(db), None if tokens is None else token_ranges(tokens)
    example = None if example_inputs is None else Example(model, example_inputs, backward)
    if example is None and (time is not None or backward or options):
        raise InputError("without example_inputs nothing is tuned, so only tokens, db and measure apply")
    end = start + (seconds or math.inf)
    request = Request(example, rows, location, start + SHARE_FOR_SEARCH * (end - start), measure, options)
    packed = (weights, scaling) != (None, None) or any(
        isinstance(each, QuantizedLinear) for each in model.modules()
    )
    with _undone_by_a_failure(model):
        norms = optimize_norms(model, example if measure else None, request.deadline)
        if packed:
            outcome = optimize_rounded(model, weights, scaling, request, end)
        else:
            restore_experts(model)
            of_layers = optimize_layers(
                model, request, (end - monotonic()) / (1 + has_tunable_experts(model))
            )
            outcome = with_experts(of_layers, model, request)
    _forget_reports(model)
    vars(model)[_REPORT] = outcome = replace(norms.added_to(outcome), elapsed=monotonic() - start)
    if packed:  # rounding skips the output layer as a rule, and stays even if it makes the model slower
        as_hoped = (outcome.speedup or 1) >= 1
    else:
        as_hoped = any((*outcome.norms, *(each.changed for each in outcome.layers))) and not outcome.skipped
    level = logging.INFO if as_hoped else logging.WARNING
    log.log(level, "optimize: %s. print(metasched.torch.report(model)) says why", outcome.summary)
    return model


@contextmanager
def _undone_by_a_failure(model: Any) -> Iterator[None]:
    """Modules change class in place, and get new tables of parameters where those change."""
    earlier = [(each, type(each), dict(vars(each))) for each in model.modules()]
    try:
        yield
    except BaseException:
        restore_experts(model)
        for module, original, attributes in earlier:
            module.__class__, module.__dict__ = original, attributes
        resume_experts(model.modules())
        raise


def report(model: Any) -> Report:
    """What the last `optimize` of this model did and measured."""
    for module in model.modules():  # it may have been wrapped since, as by PEFT or torch.compile
        if isinstance(found := vars(module).get(_REPORT), Report):
            return found
    raise InputError("this model has no report; call metasched.torch.optimize on it first")


def restore(model: Any) -> Any:
    """Undoes `optimize` and `tune_linear_layers`, and returns the model."""
    for module in model.modules():
        revert(module)
        revert_norm(module)
    restore_experts(model)
    for parameter in model.parameters():
        vars(parameter).pop(DB_TAG, None)
    _forget_reports(model)
    return model


def _forget_reports(model: Any) -> None:
    for module in model.modules():
        vars(module).pop(_REPORT, None)
