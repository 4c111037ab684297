"""The part of `optimize` for transformers' experts: tunes them, and keeps them if the model gains."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from metasched.torch.changes import tolerance_if
from metasched.torch.examples import Example
from metasched.torch.expert_ops import stored_for
from metasched.torch.experts import NAME, SETTINGS, Settings, is_experts, layer_of
from metasched.torch.quantized.experts import QuantizedExperts
from metasched.torch.reports import LayerReport, Report, RowsReport
from metasched.torch.request import Request
from metasched.torch.survey import hooked
from metasched.torch.timing import compare
from metasched.torch.verdict import RACE_SECONDS, gains, outputs_differ, why_not_kept
from metasched.workload import Experts
from metasched.workload.derived import buckets

Call = tuple[int, int, Any]


def has_tunable_experts(model: Any) -> bool:
    return any(isinstance(_layer_of(each, 1, None), Experts) for each in experts_in(model).values())


def experts_in(model: Any) -> dict[str, Any]:
    named = model.named_modules()
    return {name: each for name, each in named if is_experts(each) or isinstance(each, QuantizedExperts)}


def _layer_of(module: Any, top_k: int, dtype: Any) -> Experts | str:
    if isinstance(module, QuantizedExperts):
        return module.layer(top_k, dtype or torch.bfloat16)
    return layer_of(module, top_k)


def _device_of(module: Any) -> Any:
    return (module.down_packed_v1 if isinstance(module, QuantizedExperts) else module.down_proj).device


def use_kernels(modules: Sequence[Any], db: str | None) -> None:
    """Layers share their config, so all note what it said before any changes it."""
    for module in modules:
        vars(module)[SETTINGS] = Settings(db, module.config._experts_implementation)
    resume_experts(modules)


def resume_experts(modules: Iterable[Any]) -> None:
    """Makes the configs agree with the modules that have our settings."""
    for module in modules:
        if SETTINGS in vars(module):
            module.config._experts_implementation_internal = NAME


def restore_experts(model: Any) -> None:
    for module in model.modules():
        if (settings := vars(module).pop(SETTINGS, None)) and module.config._experts_implementation == NAME:
            module.config._experts_implementation_internal = settings.earlier


def _calls(example: Example, modules: Sequence[Any]) -> dict[Any, Counter[Call]]:
    """For each module, how often it met each number of tokens, top_k and dtype."""
    found: dict[Any, Counter[Call]] = defaultdict(Counter)

    def note(module: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        x, *routing = (*arguments, *keywords.values())
        ids = next(each for each in (x, *routing) if not each.is_floating_point())
        if ids.ndim == 2 and len(ids):
            found[module][len(ids), ids.shape[1], x.dtype] += 1

    with hooked(modules, note):
        example.prepared()()
    return found


def _choices(
    layer: Experts, wanted: Sequence[Experts], device: Any, db: str | None, failures: Mapping[Any, str]
) -> list[RowsReport]:
    stored, found = stored_for(layer, device, db), []
    what = f"{layer.weights} experts" if layer.weights else "experts"
    for workload in wanted or dict.fromkeys(each.record.workload for each in stored.parts):
        assert workload.rows
        ends = workload.rows[0], workload.rows[-1]
        names = ", ".join(sorted({kernel.name for tokens in ends if (kernel := stored.kernel(tokens))}))
        lost = "a default kernel runs: " * bool(layer.weights) + failures.get(workload, "it is not tuned")
        lost = "PyTorch's own calls won the search" if any(map(stored.part, ends)) else lost
        found.append(RowsReport(*ends, what, names or None, None if names else lost, None))
    return found


def _judged(
    report: Report, model: Any, modules: Sequence[Any], example: Example, db: str | None, timed: bool
) -> Report | str:
    """The report with the experts' share in its figures, or why they are not kept."""

    def switch(on: bool) -> Example:
        restore_experts(model)
        use_kernels(modules if on else (), db)
        return example

    narrow = any(each.down_proj.dtype.itemsize == 2 for each in modules)
    error = outputs_differ(switch(False).outputs(), switch(True).outputs(), narrow)
    if error > tolerance_if(narrow):
        return f"the model's outputs differed by {error:.1e}"
    report = replace(report, difference=error + (report.difference or 0))
    if not timed:
        return report
    race = compare(lambda: switch(False).seconds(), lambda: switch(True).seconds(), RACE_SECONDS)
    if not gains(race):
        return why_not_kept(race)
    return replace(report, speedup=race.speedup * (report.speedup or 1))


def with_experts(report: Report, model: Any, request: Request) -> Report:
    """Makes the model's experts run tuned kernels, and adds them to the report of its other layers."""
    named, example, db = experts_in(model), request.example, request.db
    if not named:
        return report
    packed = {name for name, each in named.items() if isinstance(each, QuantizedExperts)}
    places = {
        name: (_device_of(each), db or (each.db if name in packed else None)) for name, each in named.items()
    }
    with ExitStack() as resources:
        resources.callback(restore_experts, model)
        restore_experts(model)
        if example:
            resources.enter_context(example.preserving())
        calls = _calls(example, list(named.values())) if example else {}
        layers, skipped = {}, {}
        counts: dict[tuple[Any, str | None], Counter[Experts]] = defaultdict(Counter)
        for name, module in named.items():
            seen = calls.get(module, Counter())
            usual = 0 if example else getattr(module.config, "num_experts_per_tok", 0)
            _, top_k, dtype = next(iter(seen), (0, usual, getattr(model, "dtype", None)))
            layer = _layer_of(module, top_k, dtype) if top_k else "no example called it"
            if isinstance(layer, str) or (example and example.backward):
                skipped[name] = layer if isinstance(layer, str) else "the experts' kernels have no gradients"
                continue
            spans = request.tokens or [range(rows, rows + 1) for rows in sorted({rows for rows, *_ in seen})]
            wanted = [each for span in spans for each in buckets(layer.with_rows(span[0], span[-1]))]
            layers[name] = layer, wanted
            for each in wanted:
                counts[places[name]][each] += sum(seen[call] for call in seen if call[0] in each.rows) or 1
        failures = request.tune(counts) if example else {}
        choices = {name: _choices(*layers[name], *places[name], failures) for name in layers}
        switched = [
            name for name in choices if name not in packed and any(each.kernel for each in choices[name])
        ]
        modules = [named[name] for name in switched]
        # Kernels for other numbers of tokens than the example's rest on their searches.
        runs = any(
            each.kernel and each.least <= rows <= each.most
            for name in switched
            for each in choices[name]
            for rows, *_ in calls.get(named[name], ())
        )
        verdict = _judged(report, model, modules, example, db, request.timed) if example and runs else report
    if isinstance(verdict, str):
        for name in switched:
            choices[name] = [
                replace(each, kernel=None, reason=each.reason or verdict) for each in choices[name]
            ]
    else:
        report = verdict
        use_kernels(modules, db)
    for name in packed:
        named[name].db = places[name][1]
    added = (
        LayerReport(name, each.inner, each.hidden, None, tuple(choices[name]))
        for name, (each, _) in layers.items()
    )
    others = {name: reason for name, reason in report.skipped.items() if name not in named}
    return replace(report, layers=(*report.layers, *added), skipped=others | skipped)
