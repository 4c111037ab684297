"""Decides which products and fusions of a graph run our kernels: those that were measured to be faster."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch.fx import Node

from metasched.dispatch.recording import note_call
from metasched.dispatch.selection import Choice, choose, remember
from metasched.durations import parse_seconds
from metasched.runtime.source import change_listeners
from metasched.torch.inductor.calls import Call, Successors, products
from metasched.torch.inductor.norms import after_a_kernel, has_constant_weights, with_norms
from metasched.torch.inductor.patterns import PATTERNS
from metasched.torch.inductor.racing import saving
from metasched.torch.launching import as_tuned, choice_for
from metasched.torch.searching import bucket_of, tune_missing
from metasched.workload import Matmul

# What a call of our operator costs in Python beyond one of PyTorch's. On a GPU it overlaps the kernels, or a
# CUDA graph removes it.
_CPU_CALL_SECONDS = 15e-6
# Where a graph with a varying M looks for kernels if none is tuned for the M that it is compiled at.
_OTHER_ROWS = tuple(2**power for power in range(1, 15))
# Of a graph's time for searching. The rest is for the products whose fusions then lose their races.
_FIRST_SHARE = 0.8

log = logging.getLogger("metasched")
_savings: dict[tuple[Any, ...], float] = {}  # the layers of a model repeat one fusion
change_listeners.append(_savings.clear)


@dataclass(frozen=True)
class Settings:
    db: str | None = None
    autotune: bool = False
    search: Mapping[str, Any] = field(default_factory=dict)


def chosen_calls(graph: Any, settings: Settings, successors: Successors) -> list[Call]:
    """No two of them replace the same node."""
    plain, fusions = _proposals(graph, successors)
    first = _worth_a_search(plain, fusions)
    for workload in first.values():
        note_call(workload)
    _search(first, settings, _FIRST_SHARE if plain.keys() - first.keys() else 1)

    chosen, taken = [], set[Node]()

    def take(calls: Iterable[Call]) -> None:
        for call in calls:
            if taken.isdisjoint(call.nodes):
                taken.update(call.nodes)
                chosen.append(call)

    savings = {call: _saving(call, each, settings.db) for call, each in fusions.items() if call.norm}
    normalised = {call.norm.x for call in savings if call.norm and savings[call] > 0}
    for call, workload in fusions.items():
        if call not in savings:
            savings[call] = _saving(_before(normalised, call), workload, settings.db)
    take(sorted((call for call in savings if savings[call] > 0), key=lambda call: -savings[call]))

    rest = {call: workload for call, workload in plain.items() if taken.isdisjoint(call.nodes)}
    _search({call: each for call, each in rest.items() if call not in first}, settings, 1 - _FIRST_SHARE)
    take(call for call, workload in rest.items() if _has_faster_kernel(call, workload, settings.db))
    for call in (each for each in rest if each not in chosen):
        # If it is a miss, this says how to tune it.
        choose(as_tuned(rest[call], call.device, settings.db), str(call.device), settings.db, False)
    return chosen


def _proposals(graph: Any, successors: Successors) -> tuple[dict[Call, Matmul], dict[Call, Matmul]]:
    """The plain products and the fusions that some kernel could compute."""
    plain, following = [each for each in products(graph) if each.workload()], successors.in_graph(graph)
    fusions = [call for pattern in PATTERNS for call in pattern(plain, following)]
    fusions += list(with_norms([*plain, *fusions]))
    late = after_a_kernel(graph, {node for call in fusions for node in call.nodes})

    def with_workloads(calls: Iterable[Call]) -> dict[Call, Matmul]:
        marked = (replace(each, constant=has_constant_weights(each, late)) for each in calls)
        return {call: workload for call in marked if (workload := call.workload())}

    return with_workloads(plain), with_workloads(fusions)


def _before(normalised: Collection[Node], call: Call) -> Call:
    """Inductor cannot do a residual sum inside the next norm if that norm is ours."""
    has_steps = len(call.steps) > len(call.unfused[0].steps)
    return replace(call, saves_a_pass=True) if has_steps and call.results[0] in normalised else call


def _worth_a_search(plain: Mapping[Call, Matmul], fusions: Mapping[Call, Matmul]) -> dict[Call, Matmul]:
    """The calls that spare a kernel or are plain, but for those that lie within another of them."""
    normalised = {call.norm.x for call in fusions if call.norm}
    candidates = dict(plain) | {
        call: workload
        for call, workload in fusions.items()
        if len(call.unfused) > 1 or call.norm or _before(normalised, call).saves_a_pass
    }
    around: dict[Node, list[set[Node]]] = defaultdict(list)
    for call in candidates:
        for node in call.nodes:
            around[node].append(set(call.nodes))
    return {
        call: workload
        for call, workload in candidates.items()
        if not any(set(call.nodes) < other for other in around[call.nodes[0]])
    }


def _search(workloads: Mapping[Call, Matmul], settings: Settings, share_of_time: float) -> None:
    by_device: dict[Any, Counter[Matmul]] = defaultdict(Counter)
    varying = {workload for call, workload in workloads.items() if call.dynamic}
    for call, workload in workloads.items() if settings.autotune else ():
        by_device[call.device][workload] += 1
    options = dict(settings.search)
    if seconds := parse_seconds("time", options.get("time")):
        options["time"] = seconds * share_of_time
    for device, counts in by_device.items():
        tune_missing(
            counts,
            device,
            settings.db,
            partial(choice_for, device=device, db=settings.db),
            lambda each: bucket_of(each) if each in varying else each,
            **options,
        )


def _saving(call: Call, workload: Matmul, db: str | None) -> float:
    if not _is_served(call, workload, db):
        return 0.0
    parts = tuple(replace(each, constant=call.constant).workload() for each in call.unfused)
    ours = tuple(
        part is not None and _has_faster_kernel(each, part, db)
        for each, part in zip(call.unfused, parts, strict=True)
    )
    if (key := (workload, parts, ours, call.saves_a_pass, call.device, db)) not in _savings:
        remember(_savings, key, saving(call, ours, db))
        log.info("fusing %s saves %.1f us", as_tuned(workload, call.device, db), _savings[key] * 1e6)
    # In a race's short loop our call stays in the caches, so it costs less than it will in the graph.
    adds_a_call = call.device.type == "cpu" and not any(ours)
    return _savings[key] - _CPU_CALL_SECONDS * adds_a_call


def _choice(call: Call, workload: Matmul, db: str | None) -> Choice:
    return choice_for(as_tuned(workload, call.device, db), call.device, db)


def _is_served(fusion: Call, workload: Matmul, db: str | None) -> bool:
    """One wide product can beat several narrow ones even where PyTorch's kernel is the best for it."""
    choice = _choice(fusion, workload, db)
    return choice.tuned if fusion.linear and not fusion.norm else choice.kernel is not None


def _kernel_for(call: Call, workload: Matmul, db: str | None) -> Any:
    choice = _choice(call, workload, db)
    if choice.tuned or not call.dynamic:
        return choice.kernel
    others = (_choice(call, workload.at(rows), db).kernel for rows in _OTHER_ROWS)
    return next(filter(None, others), None)


def _has_faster_kernel(call: Call, workload: Matmul, db: str | None) -> bool:
    if (kernel := _kernel_for(call, workload, db)) is None:
        return False
    record = kernel.record
    if call.device.type == "cpu" and record and record.seconds and record.baseline:
        return bool(record.baseline.seconds - record.seconds > _CPU_CALL_SECONDS)
    return True
