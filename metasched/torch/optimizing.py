"""`optimize`: surveys a model, tunes its products, and keeps the changes that make it faster."""

import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any

import torch

from metasched.durations import parse_seconds
from metasched.errors import InputError
from metasched.torch.changes import Change, apply, lay_out, race
from metasched.torch.examples import Example
from metasched.torch.expert_rounding import optimize_rounded
from metasched.torch.expert_tuning import has_tunable_experts, restore_experts, with_experts
from metasched.torch.layers import as_linear, find_layers, revert
from metasched.torch.proposals import from_source, from_survey
from metasched.torch.quantized.layer import QuantizedLinear
from metasched.torch.reports import LayerReport, Report, RowsReport
from metasched.torch.request import Request
from metasched.torch.searching import Tokens, lasting_location, token_ranges
from metasched.torch.survey import shares, survey
from metasched.torch.verdict import Verdict, keep_what_helps
from metasched.workload import Matmul

_REPORT = "_metasched_report"
# On a weight, so that the compile backend finds the database that `optimize` used.
DB_TAG = "_metasched_db"
_SHARE_FOR_SEARCH = 0.85  # of the time; the races of layers and of the model take the rest
_RUNS_FOR_RACES = 24  # of the example, for which time is set aside if that is more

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

    `weights` names a format to which the layers are rounded for good. In a model that has quantised layers,
    only those are tuned. With `scaling`, `row` or `block`, layers with fp8 weights round their inputs to fp8.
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
    deadline = start + _SHARE_FOR_SEARCH * seconds if seconds else math.inf
    request = Request(example, rows, location, deadline, measure, options)
    if (weights, scaling) != (None, None) or any(
        isinstance(each, QuantizedLinear) for each in model.modules()
    ):
        outcome = optimize_rounded(model, weights, scaling, request)
        _forget_reports(model)
        vars(model)[_REPORT] = outcome
        log.info("optimize: %s", outcome.summary)
        return model
    restore_experts(model)
    named, skipped = find_layers(model)
    layers = list(named.values())
    earlier = [(layer, type(layer), dict(vars(layer))) for layer in layers]
    verdict, share = Verdict(), {}
    try:
        apply((), layers, location)
        if example is None:
            changes = from_source(model, layers, rows, location)
            # The search raced each kernel, but nobody has raced a joint launch against the separate ones.
            with torch.random.fork_rng(
                {each.use.device for each in changes if each.use.device.type == "cuda"}
            ):
                changes = _vetted(changes, model, location, alone=False, joined=measure)
        else:
            with example.preserving():
                seen = survey(example, layers)
                began, share = monotonic(), shares(example, layers)
                for_races = _RUNS_FOR_RACES * (monotonic() - began)
                for name, layer in named.items():
                    if layer not in seen.ran:
                        skipped[name] = "the example did not call it"
                changes = from_survey(seen, rows)
                budget = (seconds or math.inf) / (1 + has_tunable_experts(model))
                for_search = max(min(_SHARE_FOR_SEARCH * budget, budget - for_races), budget / 2)
                changes = _searched(changes, replace(request, deadline=start + for_search))
                changes = _vetted(changes, model, location, alone=measure, joined=measure)
                verdict = keep_what_helps(changes, example, layers, location, measure, start + budget)
        apply([each for each in changes if not each.refusal], layers, location)
    except BaseException:
        for layer, original, attributes in earlier:
            layer.__class__, layer.__dict__ = original, attributes
        raise
    for layer in layers:
        setattr(layer.weight, DB_TAG, location)
    for name in named.keys() - skipped.keys():
        if example and not any(named[name] in group for each in changes for group in each.layers):
            skipped[name] = "no kernel takes its input, or PyTorch may round float32 on the CPU"
    served = {name: layer for name, layer in named.items() if name not in skipped}
    outcome = Report(
        _layer_reports(served, changes, share),
        skipped,
        monotonic() - start,
        verdict.seconds_before,
        verdict.speedup,
        verdict.difference,
    )
    outcome = with_experts(outcome, model, request)
    _forget_reports(model)
    vars(model)[_REPORT] = outcome
    level = logging.INFO if any(each.changed for each in outcome.layers) and not skipped else logging.WARNING
    log.log(level, "optimize: %s. print(metasched.torch.report(model)) says why", outcome.summary)
    return model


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
    restore_experts(model)
    for parameter in model.parameters():
        vars(parameter).pop(DB_TAG, None)
    _forget_reports(model)
    return model


def _forget_reports(model: Any) -> None:
    for module in model.modules():
        vars(module).pop(_REPORT, None)


def _searched(changes: Sequence[Change], request: Request) -> list[Change]:
    """Tunes the changes' workloads, and gives each change its kernel or its refusal."""
    counts: dict[tuple[Any, str | None], Counter[Matmul]] = defaultdict(Counter)
    joined = {layer for each in changes if each.use.joined for group in each.layers for layer in group}
    for change in changes:
        calls = max(sum(change.calls[rows] for rows in change.rows_run), len(change.layers))
        if not change.use.joined and all(layer in joined for (layer,) in change.layers):
            calls = 1  # their joint launch usually wins, so these get what time is left
        elif change.least < change.most:
            # As if each part of a range served equally many tokens. Otherwise the longest products, which
            # gain least, would use up the time.
            calls *= max(each.most for each in changes) // change.most
        counts[change.use.device, request.db].update(dict.fromkeys(change.workloads, calls))
    failures, late = request.tune(counts), "the time was up before its turn"
    return [
        part for each in changes for part in each.looked_up(request.db, failures.get(each.workloads[0], late))
    ]


def _vetted(changes: Sequence[Change], model: Any, db: str | None, alone: bool, joined: bool) -> list[Change]:
    """Races the layers alone first, so that a joint launch has the best separate ones to beat."""
    done: list[Change] = []
    for change in sorted(changes, key=lambda each: each.use.joined):
        if change.use.joined and (change.calls or not change.refusal):
            lay_out(change, model)  # also if it is refused here, since the backend may still want it
            # With several rows the results are strided views, which not every model can take.
            if not change.refusal and max(change.calls, default=1) == 1 and change.most > 1:
                change.refusal = "no example with several rows showed that the model takes strided results"
        if change.refusal or not (joined if change.use.joined else alone):
            done.append(change)
        else:
            separate = [each for each in done if change.use.joined and not (each.use.joined or each.refusal)]
            done += race(change, separate, db)
    return done


def _layer_reports(
    layers: Mapping[str, Any], changes: Iterable[Change], share: Mapping[Any, float]
) -> tuple[LayerReport, ...]:
    short = {layer: name.removesuffix(".base_layer").rpartition(".")[2] for name, layer in layers.items()}
    choices = defaultdict(list)
    for change in sorted(changes, key=lambda each: (each.least, each.use.joined)):
        kernel = None if change.refusal else change.kernel
        speedup = change.race.speedup if kernel and change.race else None
        for group in change.layers:
            what = "with gradients" if change.use.gradients else "alone"
            what = f"in one launch of {'+'.join(short[each] for each in group)}" if group[1:] else what
            for layer in group:
                choices[layer].append(
                    RowsReport(change.least, change.most, what, kernel, change.refusal, speedup)
                )
    return tuple(
        LayerReport(name, *as_linear(layer).shape, share.get(layer), tuple(choices[layer]))  # type: ignore[call-arg]
        for name, layer in layers.items()
    )
