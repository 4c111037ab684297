"""Joins a graph's quantised layers that read one input: Q, K and V, or a gate and its `up`.

No library competes for packed weights, so the times of their searches decide, and nothing is raced here.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.fx import Node

from metasched.torch.inductor.calls import Call, aten, example_of, insert, is_symbolic, value
from metasched.torch.inductor.choosing import Settings
from metasched.torch.inductor.patterns import epilogues, readers
from metasched.torch.launching import choice_for
from metasched.torch.quantized.joining import packed_group
from metasched.torch.quantized.operator import layer_workload, packed_linear
from metasched.torch.searching import bucket_of, tune_missing
from metasched.workload import Matmul
from metasched.workload.formats import TILE_ROWS
from metasched.workload.fusions import GATES

_PASS_SECONDS = 1e-6  # the least that Inductor's own kernel for a gate takes


@dataclass(frozen=True)
class _Group:
    """Calls of `packed_linear`, whose arguments are x, data, bias, format, n and db."""

    layers: tuple[Node, ...]
    gated: Call | None = None  # the nodes from the first layer to its product with the second

    @property
    def x(self) -> Node:
        return self.layers[0].args[0]

    @property
    def place(self) -> tuple[Any, str | None]:
        """Where its kernel is looked up: the device, and the layers' own database."""
        return value(self.x).device, self.layers[0].args[5]

    @property
    def workload(self) -> Matmul:
        """At the sizes of the call that is being compiled."""
        (*outer, k), (_, _, bias, format, n, _) = example_of(self.x).shape, self.layers[0].args
        n = n if self.gated else sum(each.args[4] for each in self.layers)
        plain = layer_workload(math.prod(outer), n, k, value(self.x).dtype, format, bias is not None)
        return replace(plain, gate=self.gated.steps[0]) if self.gated else plain

    @property
    def seconds(self) -> float:
        """Infinite if it is not tuned."""
        kernel = choice_for(self.workload, *self.place).kernel
        return (kernel and kernel.record and kernel.record.seconds) or math.inf

    @property
    def alone(self) -> list["_Group"]:
        return [_Group((each,)) for each in self.layers]


def join_packed_layers(graph: Any, settings: Settings, successors: Mapping[Node, Node]) -> None:
    layers = [
        node
        for node in graph.find_nodes(op="call_function", target=packed_linear)
        if (x := example_of(node.args[0])) is not None and x.numel()
    ]
    rows, gates = list(_in_a_row(layers, successors)), list(_gates(layers))
    if settings.autotune:
        joined = {layer for group in rows for layer in group.layers}
        _search([*rows, *gates, *(_Group((each,)) for each in layers if each not in joined)], settings)

    def apart(group: _Group) -> float:
        return sum(each.seconds for each in group.alone)

    rows = [group for group in rows if group.seconds <= apart(group)]
    chosen = []
    for gate in gates:
        rivals = [group.seconds for group in rows if set(group.layers) == set(gate.layers)]
        if gate.seconds < min([apart(gate), *rivals]) + _PASS_SECONDS:
            chosen.append(gate)
    taken: set[Node] = set()
    for group in (*chosen, *rows):
        if taken.isdisjoint(group.layers):
            taken.update(group.layers)
            _rewrite(graph, group)


def _kind(layer: Node) -> tuple[Any, ...]:
    x, _, bias, format, _, db = layer.args
    return x, bias is None, format, db


def _in_a_row(layers: Sequence[Node], successors: Mapping[Node, Node]) -> Iterator[_Group]:
    # The results become slices of one tensor, which a caller or `as_strided` would notice.
    by_weight = {
        (_kind(layer), layer.args[1]): layer
        for layer in layers
        if not any(each.op == "output" or each.target is aten.as_strided.default for each in readers(layer))
    }
    following = {
        layer: after
        for (kind, weight), layer in by_weight.items()
        if (after := by_weight.get((kind, successors.get(weight))))
        and layer.args[4] % TILE_ROWS == 0
        and successors.get(layer.args[2]) is after.args[2]
    }
    for first in [each for each in following if each not in following.values()]:
        row = [first]
        while row[-1] in following:
            row.append(following[row[-1]])
        yield _Group(tuple(row))


def _gates(layers: Sequence[Node]) -> Iterator[_Group]:
    """No kernel has a gate after biases, or after rounding its input."""
    for layer in (each for each in layers if each.args[2] is None and "+" not in each.args[3]):
        for chain in epilogues([Call(layer.args[0], (layer.args[1],), (), (), (layer,), (layer,))], {}):
            if chain.steps[1:] != ("mul",) or chain.steps[0] not in GATES or chain.shape is not None:
                continue
            (up,) = chain.operands
            if (
                up in layers
                and len(up.users) == 1
                and (_kind(up), up.args[4]) == (_kind(layer), layer.args[4])
            ):
                yield _Group((layer, up), chain)


def _search(groups: Sequence[_Group], settings: Settings) -> None:
    wanted: dict[tuple[Any, str | None], Counter[Matmul]] = defaultdict(Counter)
    for group in groups:
        wanted[group.place][group.workload] += 1
    varying = {group.workload for group in groups if any(map(is_symbolic, value(group.x).shape))}
    for (device, db), counts in wanted.items():
        choice = partial(choice_for, device=device, db=db)
        tune_missing(
            counts,
            device,
            db,
            choice,
            lambda each: bucket_of(each) if each in varying else each,
            **settings.search,
        )


def _rewrite(graph: Any, group: _Group) -> None:
    _, data, biases, formats, widths, dbs = map(list, zip(*(each.args for each in group.layers), strict=True))
    gate = group.gated.steps[0] if group.gated else None
    arguments = group.x, data, [each for each in biases if each is not None], formats[0], widths, gate, dbs[0]
    with graph.inserting_before(group.gated.results[0] if group.gated else min(group.layers)):
        result = insert(graph, packed_group, *arguments)
        if group.gated:
            group.gated.results[0].replace_all_uses_with(result)
        for place, layer in enumerate(() if group.gated else group.layers):
            start = sum(widths[:place])
            layer.replace_all_uses_with(
                insert(graph, aten.slice.Tensor, result, -1, start, start + widths[place])
            )
    for node in sorted({*group.layers, *(group.gated.nodes if group.gated else ())}, reverse=True):
        graph.erase_node(node)
