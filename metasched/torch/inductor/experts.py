"""Replaces transformers' experts by kernels, and PyTorch's grouped products where ours are faster."""

import functools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from metasched.dispatch.selection import Choice
from metasched.kinds.grouped.routings import timed_routings
from metasched.runtime.source import change_listeners
from metasched.torch.expert_ops import (
    described,
    experts,
    grouped_mm,
    layer_for,
    product_of,
    stored_for,
    within,
)
from metasched.torch.experts import SETTINGS, inputs_of, layer_of, module_with, warn_of_miss
from metasched.torch.inductor.calls import aten, example_of, is_symbolic, value
from metasched.torch.inductor.choosing import Settings
from metasched.torch.searching import tune_missing
from metasched.torch.timing import compare, device_timer, wall_seconds
from metasched.workload import Experts, GroupedMatmul
from metasched.workload.derived import buckets
from metasched.workload.routed import Routed

_RACE_SECONDS, _RACED_ROUTINGS = 0.1, 4

log = logging.getLogger("metasched")


def _fake(node: Any) -> Any:
    """The tensor that describes a result in Dynamo's graph, or None."""
    found = node.meta.get("example_value")
    return found if isinstance(found, torch.Tensor) else None


def _hint(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _search(calls: Sequence[tuple[Routed, Any, Any]], settings: Settings) -> None:
    """Each call has its workload of one row, its rows and its device. Rows that vary get their bucket."""
    wanted: dict[Any, Counter[Any]] = defaultdict(Counter)
    for like, rows, device in calls if settings.autotune else ():
        if count := _hint(rows):
            around = next(each for each in buckets(like.with_rows(1, 16 * count)) if count in each.rows)
            if not stored_for(like, device, settings.db).part(count):
                wanted[device][around if is_symbolic(rows) else like.at(count)] += 1
    for device, counts in wanted.items():
        tune_missing(counts, device, settings.db, lambda _: Choice(), lambda each: each, **settings.search)


@dataclass(frozen=True)
class _Traced:
    """One call of a layer of experts, as the nodes that its own implementation left in a graph."""

    module: Any
    layer: Experts
    nodes: list[Node]
    inputs: list[Node]  # as the operator takes them
    result: Node


def _traced_layers(graph: Any, real: Mapping[Node, Any]) -> Iterator[_Traced]:
    calls: dict[Any, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for key, (_, kind) in node.meta.get("nn_module_stack", {}).items():
            if hasattr(kind, "_apply_gate") and node.op != "placeholder":
                calls[key].append(node)
    for nodes in calls.values():
        inside = set(nodes)
        read = list({each: None for node in nodes for each in node.all_input_nodes if each not in inside})
        held = {id(real[each]): each for each in read if each in real}
        # The second product's weights are the last stack of matrices that it reads.
        stacks = [real[each] for each in held.values() if getattr(_fake(each), "ndim", 0) == 3]
        module = module_with(stacks[-1]) if stacks else None
        results = [each for each in nodes if each.users.keys() - inside and _fake(each) is not None]
        if module is not None and module.has_gate and _runs_as_written(module) and len(results) == 1:
            weights = [held.get(id(each)) for each in inputs_of(module)]
            others = [each for each in read if each not in weights and getattr(_fake(each), "ndim", 0) > 0]
            yield from _recognised(module, nodes, weights, others, results[0])


def _runs_as_written(module: Any) -> bool:
    """A hook, or a subclass's own `forward`, is traced among the same nodes."""
    changed = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return not changed and hasattr(type(module).forward, "__wrapped__")


def _recognised(
    module: Any, nodes: list[Node], weights: list[Any], others: list[Node], result: Node
) -> Iterator[_Traced]:
    if None in weights or len(others) != 3 or any(_fake(each).ndim != 2 for each in others):
        return
    # The ids are the integers, and a token has fewer routing weights than features.
    ids, shares, x = sorted(
        others, key=lambda each: (_fake(each).is_floating_point(), _hint(_fake(each).shape[1]))
    )
    layer, y = layer_of(module, _hint(_fake(ids).shape[1])), _fake(result)
    if isinstance(layer, str) or y.requires_grad or layer.top_k >= layer.hidden:
        return
    if (
        y.ndim == 2
        and y.dtype == _fake(x).dtype == module.down_proj.dtype
        and _hint(y.shape[1]) == layer.hidden
    ):
        yield _Traced(module, layer, nodes, [x, *weights[:2], ids, shares, *weights[2:]], result)


def replace_experts(module: Any, inputs: Sequence[Any], settings: Settings) -> None:
    """On Dynamo's graph, where nodes still say which module they came from."""
    graph = module.graph
    real = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=False))
    ours = graph.find_nodes(op="call_function", target=experts)
    traced = [
        each for each in _traced_layers(graph, real) if experts not in (node.target for node in each.nodes)
    ]
    calls = [(each.layer, _fake(each.inputs[0])) for each in traced]
    for node in ours:
        x, _, _, ids, _, _, description, db = node.args
        node.update_arg(7, settings.db or db)
        calls.append((layer_for(description, _hint(_fake(ids).shape[1]), _fake(x).dtype), _fake(x)))
    _search([(layer, x.shape[0], x.device) for layer, x in calls], settings)
    replaced: dict[Node, Node] = {}  # one layer's result may be the next one's input
    for call in traced:
        x, gate_up, down, ids, shares, *biases = (replaced.get(each, each) for each in call.inputs)
        tokens, device = _fake(x).shape[0], _fake(x).device
        db = settings.db or getattr(getattr(call.module, SETTINGS, None), "db", None)
        if not _hint(tokens):
            continue
        if not within(tokens, (stored := stored_for(call.layer, device, db)).spans()):
            warn_of_miss(call.layer, _hint(tokens), device, stored)
            continue
        with graph.inserting_after(call.result):
            y = graph.call_function(experts)
        with graph.inserting_before(y):
            routing = graph.call_method("long", (ids,)), graph.call_method("float", (shares,))
        y.args, y.meta = (
            (x, gate_up, down, *routing, biases, described(call.layer), db),
            dict(call.result.meta),
        )
        call.result.replace_all_uses_with(replaced.setdefault(call.result, y))
        for node in reversed(call.nodes):
            if not node.users:
                graph.erase_node(node)
    graph.lint()
    module.recompile()


def replace_grouped_products(graph: Any, settings: Settings) -> None:
    """On a forward or a backward graph of ATen's operators."""
    found = {}
    for node in graph.find_nodes(op="call_function", target=aten._grouped_mm.default):
        operands = [*node.args, *node.kwargs.values()]
        if len(tensors := [each for each in operands if each is not None]) != 3 or operands[2] is None:
            continue  # it has no groups, or a bias or a dtype of its own
        a, b, ends, c = examples = [example_of(each) for each in (*tensors, node)]
        if (
            all(each is not None for each in examples)
            and c.is_contiguous()
            and (product := product_of(a, b, len(ends)))
        ):
            found[node] = product[0], value(tensors[0]).shape[b.ndim == 2], value(node).device, tensors
    _search([each[:3] for each in found.values()], settings)
    for node, (like, rows, device, tensors) in found.items():
        if _is_faster(like.at(_hint(rows)), device, settings.db):
            node.target, node.args, node.kwargs = grouped_mm, (*tensors, settings.db), {}
            node.meta["eager_input_vals"] = (*map(value, tensors), settings.db), {}  # the strides to keep


@functools.lru_cache(maxsize=256)
def _is_faster(workload: GroupedMatmul, device: Any, db: str | None) -> bool:
    """The search raced a loop of plain products, and not `grouped_mm`."""
    if (kernel := stored_for(workload.at(1), device, db).kernel(workload.m)) is None:
        return False
    generator, dtype = torch.Generator(device), getattr(torch, workload.dtype)
    a, b = (
        torch.empty(workload.operands[name].shape, dtype=dtype, device=device).uniform_(
            -1, 1, generator=generator
        )
        for name in "ab"
    )
    a, b = a.mT if workload.layout == "tn" else a, b.mT if workload.layout == "nt" else b
    timed: Any = kernel.workload
    routings = [
        torch.from_numpy(each).to(device) for each in timed_routings(timed.at(workload.m))[:_RACED_ROUTINGS]
    ]

    def timer(product: Any) -> Any:
        def work() -> None:
            for ends in routings:
                product(ends)

        # Elsewhere PyTorch's product waits for the host, and so fits no graph.
        if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] not in (9, 10):
            return lambda: wall_seconds(work, [device])
        return device_timer(work, device)

    theirs, ours = (
        timer(lambda ends: aten._grouped_mm(a, b, ends)),
        timer(lambda ends: grouped_mm(a, b, ends, db)),
    )
    race = compare(theirs, ours, _RACE_SECONDS)
    log.info("%s runs at %.2fx of grouped_mm", workload, race.speedup)
    return race.saved > 0


change_listeners.append(_is_faster.cache_clear)
