"""The part of `optimize` for `Linear` and `Conv1D` layers: surveys them, tunes them, and keeps what helps."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any

import torch

from metasched.torch.changes import Change, apply, lay_out, race
from metasched.torch.layers import as_linear, find_layers
from metasched.torch.proposals import from_source, from_survey
from metasched.torch.reports import LayerReport, Report, RowsReport
from metasched.torch.request import Request
from metasched.torch.survey import shares, survey
from metasched.torch.verdict import Verdict, keep_what_helps
from metasched.workload import Matmul

# On a weight, so that the compile backend finds the database that `optimize` used.
DB_TAG = "_metasched_db"
SHARE_FOR_SEARCH = 0.85  # of the time; the races of layers and of the model take the rest
_RUNS_FOR_RACES = 24  # of the example, for which time is set aside if that is more


def optimize_layers(model: Any, request: Request, seconds: float) -> Report:
    """`seconds` is for the searches and the races together."""
    start, example, db, timed = monotonic(), request.example, request.db, request.timed
    named, skipped = find_layers(model)
    layers, verdict, share = list(named.values()), Verdict(), {}
    apply((), layers, db)
    if example is None:
        changes = from_source(model, layers, request.tokens, db)
        # The search raced each kernel, but nobody has raced a joint launch against the separate ones.
        with torch.random.fork_rng({each.use.device for each in changes if each.use.device.type == "cuda"}):
            changes = _vetted(changes, model, db, alone=False, joined=timed)
    else:
        with example.preserving():
            seen = survey(example, layers)
            began, share = monotonic(), shares(example, layers)
            for_races = _RUNS_FOR_RACES * (monotonic() - began)
            for name, layer in named.items():
                if layer not in seen.ran:
                    skipped[name] = "the example did not call it"
            changes = from_survey(seen, request.tokens)
            for_search = max(min(SHARE_FOR_SEARCH * seconds, seconds - for_races), seconds / 2)
            changes = _searched(changes, replace(request, deadline=start + for_search))
            changes = _vetted(changes, model, db, alone=timed, joined=timed)
            verdict = keep_what_helps(changes, example, layers, db, timed, start + seconds)
    apply([each for each in changes if not each.refusal], layers, db)
    for layer in layers:
        setattr(layer.weight, DB_TAG, db)
    for name in named.keys() - skipped.keys():
        if example and not any(named[name] in group for each in changes for group in each.layers):
            skipped[name] = "no kernel takes its input, or PyTorch may round float32 on the CPU"
    served = {name: layer for name, layer in named.items() if name not in skipped}
    figures = verdict.seconds_before, verdict.speedup, verdict.difference
    return Report(_layer_reports(served, changes, share), skipped, monotonic() - start, *figures)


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
