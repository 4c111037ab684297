"""Decides which products and fusions of a graph run our kernels: those that were measured to be faster."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from metasched.dispatch.recording import note_call
from metasched.dispatch.selection import choose, remember
from metasched.runtime.source import change_listeners
from metasched.torch.fused_op import ACTIVATIONS, apply_step, fused
from metasched.torch.inductor.calls import Call, Successors, example_of, products
from metasched.torch.inductor.patterns import PATTERNS
from metasched.torch.launching import choice_for
from metasched.torch.searching import bucket_of, tune_missing
from metasched.torch.timing import compare, device_timer
from metasched.workload import Matmul
from metasched.workload.epilogue import parse_steps

# What a call of our operator costs in Python beyond one of PyTorch's. On a GPU it overlaps the kernels, or a
# CUDA graph removes it.
_CPU_CALL_SECONDS = 15e-6
# Where a graph with a varying M looks for kernels if none is tuned for the M that it is compiled at.
_OTHER_ROWS = tuple(2**power for power in range(1, 15))
# A race goes through copies of the weights, so that it finds them as cold as a model does.
_ROTATED_BYTES, _MOST_COPIES = 128 << 20, 16
_RACE_SECONDS = 0.1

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
    workloads = {call: workload for call in products(graph) if (workload := call.workload())}
    plain, following = list(workloads), successors.in_graph(graph)
    proposed = [call for pattern in PATTERNS for call in pattern(plain, following)]
    fusions = {call: workload for call in proposed if (workload := call.workload())}
    wanted = workloads | {call: fusions[call] for call in _longest(list(fusions))}
    for workload in wanted.values():
        note_call(workload)
    if settings.autotune:
        _search(wanted, settings)

    ours = [call for call in plain if _has_faster_kernel(call, workloads[call], settings.db)]
    savings = {}
    for call, workload in fusions.items():
        if _is_served(call, workload, settings.db):
            parts = tuple((workloads[each], each in ours) for each in call.unfused)
            if (key := (workload, parts, call.saves_a_pass, call.device, settings.db)) not in _savings:
                remember(_savings, key, saving(call, [each in ours for each in call.unfused], settings.db))
                log.info("fusing %s saves %.1f us", workload, _savings[key] * 1e6)
            savings[call] = _savings[key]
    gainful = sorted((call for call in savings if savings[call] > 0), key=lambda call: -savings[call])
    chosen, taken = [], set[Any]()
    for call in (*gainful, *ours):
        if taken.isdisjoint(call.nodes):
            taken.update(call.nodes)
            chosen.append(call)
    return chosen


def _longest(fusions: Sequence[Call]) -> list[Call]:
    """Those that are worth a search: of the chains that reach a node, the one with the most steps."""
    most: Counter[Any] = Counter()
    for call in fusions:
        for node in () if call.linear else call.nodes:
            most[node] = max(most[node], len(call.steps))
    return [call for call in fusions if call.linear or len(call.steps) == most[call.results[0]]]


def _search(workloads: Mapping[Call, Matmul], settings: Settings) -> None:
    by_device: dict[Any, Counter[Matmul]] = defaultdict(Counter)
    varying = {workload for call, workload in workloads.items() if call.dynamic}
    for call, workload in workloads.items():
        by_device[call.device][workload] += 1
    for device, counts in by_device.items():
        tune_missing(
            counts,
            device,
            settings.db,
            partial(choice_for, device=device, db=settings.db),
            lambda each: bucket_of(each) if each in varying else each,
            **settings.search,
        )


def _is_served(fusion: Call, workload: Matmul, db: str | None) -> bool:
    """One wide product can beat several narrow ones even where PyTorch's kernel is the best for it."""
    choice = choice_for(workload, fusion.device, db)
    return choice.tuned if fusion.linear else choice.kernel is not None


def _kernel_for(call: Call, workload: Matmul, db: str | None) -> Any:
    choice = choice_for(workload, call.device, db)
    if choice.tuned or not call.dynamic:
        return choice.kernel
    others = (choice_for(workload.at(rows), call.device, db).kernel for rows in _OTHER_ROWS)
    return next(filter(None, others), None)


def _has_faster_kernel(call: Call, workload: Matmul, db: str | None) -> bool:
    if (kernel := _kernel_for(call, workload, db)) is None:
        choose(workload, str(call.device), db, False)  # if it is a miss, this says how to tune it
        return False
    record = kernel.record
    if call.device.type == "cpu" and record and record.seconds and record.baseline:
        return bool(record.baseline.seconds - record.seconds > _CPU_CALL_SECONDS)
    return True


def saving(call: Call, by_kernel: Sequence[bool], db: str | None) -> float:
    """The seconds that a fusion saves over its unfused calls, each by our kernel or by PyTorch."""
    generator = torch.Generator(call.device)

    def random(like: Any) -> Any:
        span = 1 + sum((size - 1) * step for size, step in zip(like.shape, like.stride(), strict=True))
        memory = torch.randn(span, dtype=like.dtype, device=call.device, generator=generator)
        return memory.as_strided(like.shape, like.stride())

    def tensors(nodes: Sequence[Any]) -> list[Any]:
        found = [random(example_of(each)) for each in nodes]
        return list(torch.cat(found).split([len(each) for each in found])) if call.linear and found else found

    a, operands = random(example_of(call.a)), tensors(call.operands)
    size = sum(example_of(each).nbytes for each in call.weights)
    copies = [tensors(call.weights) for _ in range(min(1 + _ROTATED_BYTES // size, _MOST_COPIES))]
    other = torch.zeros(1, device=call.device)

    def together() -> None:
        for weights in copies:
            other.neg_()  # in a model, someone else's kernel comes first
            fused(a, weights, call.linear, call.epilogue, operands, db, None)

    def apart() -> None:
        for weights in copies:
            other.neg_()
            for place, (part, weight) in enumerate(zip(call.unfused, weights, strict=True)):
                its_own = operands[place : place + len(part.operands)]
                b = weight.t() if call.linear else weight
                if by_kernel[place]:
                    c = fused(a, [b], False, part.epilogue, its_own, db, None)
                else:
                    c = _as_in_graph(part, a, b, its_own)
            if call.saves_a_pass:
                _one_pass(replace(call, steps=call.steps[len(part.steps) :]), c, operands[len(its_own) :])

    with torch.autocast(call.device.type, enabled=False):
        timers = device_timer(apart, call.device), device_timer(together, call.device)
        return compare(*timers, _RACE_SECONDS).saved / len(copies)


def _as_in_graph(product: Call, a: Any, b: Any, operands: Sequence[Any]) -> Any:
    if operands:
        return product.nodes[0].target(operands[0], a, b, **product.nodes[0].kwargs)
    return torch.matmul(a, b)


def _one_pass(call: Call, c: Any, operands: Sequence[Any]) -> None:
    """Inductor does all the steps in one kernel, which takes at least as long as the dearest of them."""
    steps = parse_steps(call.steps)
    step = next((each for each in steps if each.op.name in ACTIVATIONS), steps[0])
    apply_step(step, c, operands[0] if step.operand else None)
