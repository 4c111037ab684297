"""The part of `optimize` for transformers' experts: tunes them, and keeps them if the model gains."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from time import monotonic
from typing import Any

from metasched.torch.examples import Example, difference
from metasched.torch.experts import NAME, SETTINGS, Settings, is_experts, layer_of, stored_for
from metasched.torch.reports import LayerReport, Report, RowsReport
from metasched.torch.searching import tune_all
from metasched.torch.timing import compare
from metasched.workload import Experts
from metasched.workload.derived import buckets

_RACE_SECONDS = 2.0


def has_tunable_experts(model: Any) -> bool:
    return any(is_experts(each) and isinstance(layer_of(each, 1), Experts) for each in model.modules())


def use_kernels(modules: Sequence[Any], db: str | None) -> None:
    """Layers share their config, so all note what it said before any changes it."""
    for module in modules:
        vars(module)[SETTINGS] = Settings(db, module.config._experts_implementation)
    for module in modules:
        module.config._experts_implementation_internal = NAME


def restore_experts(model: Any) -> None:
    for module in model.modules():
        if (settings := vars(module).pop(SETTINGS, None)) and module.config._experts_implementation == NAME:
            module.config._experts_implementation_internal = settings.earlier


def _calls(example: Example, modules: Sequence[Any]) -> dict[Any, Counter[tuple[int, int]]]:
    """For each module, how often it met each number of tokens and top_k."""
    found: dict[Any, Counter[tuple[int, int]]] = defaultdict(Counter)

    def note(module: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        ids = next(each for each in (*arguments, *keywords.values()) if not each.is_floating_point())
        if ids.ndim == 2 and len(ids):
            found[module][tuple(ids.shape)] += 1

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        example.prepared()()
    return found


def _choices(
    layer: Experts, wanted: Sequence[Experts], db: str | None, failures: Mapping[Any, str]
) -> list[RowsReport]:
    stored, found = stored_for(layer, db), []
    for workload in wanted or dict.fromkeys(each.record.workload for each in stored.parts):
        assert workload.rows
        parts = [stored.part(tokens) for tokens in (workload.rows[0], workload.rows[-1])]
        names = ", ".join(sorted({kernel.name for each in parts if each and (kernel := stored.kernel(each))}))
        lost = (
            "PyTorch's own calls won the search" if any(parts) else failures.get(workload, "it is not tuned")
        )
        found.append(
            RowsReport(
                workload.rows[0], workload.rows[-1], "experts", names or None, None if names else lost, None
            )
        )
    return found


def _judged(
    report: Report, model: Any, modules: Sequence[Any], example: Example, db: str | None, timed: bool
) -> Report | str:
    """The report with the experts' share in its figures, or why they are not kept."""

    def switch(on: bool) -> Example:
        restore_experts(model)
        use_kernels(modules if on else (), db)
        return example

    expected, found = switch(False).outputs(), switch(True).outputs()
    narrow = any(each.down_proj.dtype.itemsize == 2 for each in modules)
    # In 16 bits a near tie between tokens can flip, and all that is generated after it differs.
    errors = [difference(expected.first, found.first)] if expected.first else []
    error = max(errors + ([] if narrow and errors else [difference(expected.last, found.last)]))
    if error > (0.05 if narrow else 1e-3):
        return f"the model's outputs differed by {error:.1e}"
    report = replace(report, difference=error + (report.difference or 0))
    if not timed:
        return report
    race = compare(lambda: switch(False).seconds(), lambda: switch(True).seconds(), _RACE_SECONDS)
    if race.speedup <= 1:
        return f"the model ran at {race.speedup:.2f}x with it"
    return replace(report, speedup=race.speedup * (report.speedup or 1))


def with_experts(
    report: Report,
    model: Any,
    example: Example | None,
    tokens: Sequence[range] | None,
    db: str | None,
    deadline: float,
    timed: bool,
    options: Mapping[str, Any],
) -> Report:
    """Makes the model's experts run tuned kernels, and adds them to the report of its other layers."""
    start, named = monotonic(), {name: each for name, each in model.named_modules() if is_experts(each)}
    if not named:
        return report
    with ExitStack() as resources:
        resources.callback(restore_experts, model)
        if example:
            resources.enter_context(example.preserving())
        calls = _calls(example, list(named.values())) if example else {}
        layers, skipped, counts = {}, {}, Counter[Experts]()
        for name, module in named.items():
            shapes = calls.get(module, Counter())
            top_k = next(
                (k for _, k in shapes), None if example else getattr(module.config, "num_experts_per_tok", 0)
            )
            layer = layer_of(module, top_k) if top_k else "no example called it"
            if isinstance(layer, str) or (example and example.backward):
                skipped[name] = layer if isinstance(layer, str) else "the experts' kernels have no gradients"
                continue
            spans = tokens or [range(rows, rows + 1) for rows, _ in sorted(shapes)]
            wanted = [each for span in spans for each in buckets(layer.with_rows(span[0], span[-1]))]
            layers[name] = layer, wanted
            for each in wanted:
                counts[each] += sum(count for (rows, _), count in shapes.items() if rows in each.rows) or 1
        failures: Mapping[Any, str] = {}
        if example and counts:
            limit = {"time": max(deadline - monotonic(), 0.001)} if deadline < math.inf else {}
            failures = tune_all(counts, "cpu", db, **options, **limit).failures
        choices = {name: _choices(layer, wanted, db, failures) for name, (layer, wanted) in layers.items()}
        modules = [named[name] for name, own in choices.items() if any(each.kernel for each in own)]
        # Kernels for other numbers of tokens than the example's rest on their searches.
        runs = any(
            each.kernel and each.least <= rows <= each.most
            for name, own in choices.items()
            for each in own
            for rows, _ in calls.get(named[name], ())
        )
        verdict = _judged(report, model, modules, example, db, timed) if example and runs else report
    if isinstance(verdict, str):
        choices = {
            name: [replace(each, kernel=None, reason=each.reason or verdict) for each in own]
            for name, own in choices.items()
        }
    else:
        report = verdict
        use_kernels(modules, db)
    added = (
        LayerReport(name, each.inner, each.hidden, None, tuple(choices[name]))
        for name, (each, _) in layers.items()
    )
    return replace(
        report,
        layers=(*report.layers, *added),
        skipped={**report.skipped, **skipped},
        elapsed=report.elapsed + monotonic() - start,
    )
