"""Fuses a graph's quantised layers with each other, and with their norms, gates and epilogues.

The patterns are those of dense layers. No library competes for packed weights, so the times of the searches
decide, and nothing is raced here.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from metasched.dispatch.selection import warn_once
from metasched.errors import InputError
from metasched.records import Record, Timing, is_representative, is_throttled
from metasched.torch.inductor.calls import Call, aten, example_of, rewrite, value
from metasched.torch.inductor.choosing import Settings
from metasched.torch.inductor.norms import after_a_kernel, has_constant_weights, with_norms
from metasched.torch.inductor.patterns import epilogues, gates, readers, reshaped
from metasched.torch.launching import as_tuned, choice_for
from metasched.torch.quantized.joining import packed_fused
from metasched.torch.quantized.operator import layer_workload, packed_linear
from metasched.torch.searching import bucket_of, tune_missing
from metasched.workload import Matmul
from metasched.workload.formats import TILE_ROWS

_PASS_SECONDS = 2e-6  # the least that a kernel of Inductor's takes, for a norm or a gate


def _seconds(record: Record | None) -> float:
    return (record and record.seconds) or math.inf


def _method(record: Record) -> tuple[Timing, bool]:
    return Timing.of(record.method), is_throttled(record)


@dataclass(frozen=True, eq=False, kw_only=True)
class _PackedCall(Call):
    format: str
    widths: tuple[int, ...]
    db: str | None  # the layer's own

    def operator(self, a: Node, db: str | None, search: str | None) -> tuple[Any, ...]:
        layer = a, list(self.weights), list(self.widths), self.format, self.db
        return packed_fused, *layer, self.epilogue, list(self.operands), *self.fusion

    def workload(self) -> Matmul | None:
        (m, k), dtype = example_of(self.a).shape, value(self.a).dtype
        fields = {"gate": self.gate, "norm": self.norm and self.norm.epsilon, "constant": self.constant}
        try:
            plain = layer_workload(m, sum(self.widths), k, dtype, self.format, False)
            return replace(plain, epilogue=self.epilogue, **fields)  # type: ignore[arg-type]
        except InputError:
            return None

    @property
    def record(self) -> Record | None:
        workload, place = self.workload(), (self.device, self.db)
        kernel = workload and choice_for(as_tuned(workload, *place), *place).kernel
        return kernel.record if kernel else None

    @property
    def gains(self) -> bool:
        """A wider layer has default kernels, as narrow ones do. Any other fusion must be tuned."""
        layers = [each for each in self.unfused if isinstance(each, _PackedCall)]
        fused, *apart = (each.record for each in (self, *layers))
        records = [each for each in (fused, *apart) if each]
        if fused and len(set(map(_method, records))) > 1:
            stale = min(records, key=is_representative).workload
            advice = f"{stale} was timed by another method, so it is not fused; tune it again"
            warn_once((advice,), advice)
            return False
        together, alone = _seconds(fused), sum(map(_seconds, apart))
        if self.linear and not self.norm:
            return together <= alone
        passes = bool(self.norm) + bool(self.gate) + self.saves_a_pass
        return together < alone + _PASS_SECONDS * max(passes, 0.5)


def fuse_packed_layers(graph: Any, settings: Settings, successors: Mapping[Node, Node]) -> None:
    layers = list(_layers(graph))
    narrow = [each for each in layers if value(each.a).dtype is not torch.float32]  # or fusing would round
    found: list[Any] = [*_in_a_row(layers, successors), *epilogues(narrow, {})]
    found += [each for each in gates(narrow, {}) if len({_kind(part, True) for part in each.unfused}) == 1]
    found += list(with_norms(each for each in (*layers, *found) if value(each.a).dtype is not torch.float32))
    # Dense layers may yet take over any other kernel of Inductor's, so only an embedding counts.
    late = after_a_kernel(graph, {node for node in graph.nodes if node.target is not aten.embedding.default})
    marked = (replace(each, constant=has_constant_weights(each, late)) for each in found)
    fusions = sorted((each for each in marked if each.workload()), key=lambda each: -len(each.nodes))
    if settings.autotune:
        _search([*layers, *_disjoint(fusions)], settings)
        # Where the largest fusion loses, the next largest gets its turn.
        _search(_disjoint([each for each in fusions if each.gains or not each.record]), settings)
    rewrite(graph, _disjoint([each for each in fusions if each.gains]), None, None)


def _layers(graph: Any) -> Iterator[_PackedCall]:
    for node in graph.find_nodes(op="call_function", target=packed_linear):
        x, data, bias, format, n, db = node.args
        if (example := example_of(x)) is not None and example.ndim == 2 and example.numel():
            steps, operands = ((), ()) if bias is None else (("bias",), (bias,))
            yield _PackedCall(
                x, (data,), steps, operands, (node,), (node,), format=format, widths=(n,), db=db
            )


def _kind(layer: Any, with_width: bool = False) -> tuple[Any, ...]:
    return reshaped(layer.a)[-1], layer.steps, layer.format, layer.db, with_width and layer.widths


def _in_a_row(layers: Sequence[_PackedCall], successors: Mapping[Node, Node]) -> Iterator[_PackedCall]:
    # The results become slices of one tensor, which a caller or `as_strided` would notice.
    by_weight = {
        (_kind(layer), layer.weights[0]): layer
        for layer in layers
        if not any(
            each.op == "output" or each.target is aten.as_strided.default for each in readers(layer.nodes[0])
        )
    }
    following = {
        layer: after
        for (kind, weight), layer in by_weight.items()
        if (after := by_weight.get((kind, successors.get(weight))))
        and layer.widths[0] % TILE_ROWS == 0
        and tuple(map(successors.get, layer.operands)) == after.operands
    }
    for first in [each for each in following if each not in following.values()]:
        row = [first]
        while row[-1] in following:
            row.append(following[row[-1]])
        names = ("weights", "operands", "nodes", "results", "widths")
        joined: dict[str, Any] = {name: sum((getattr(each, name) for each in row), ()) for name in names}
        yield replace(min(row, key=lambda each: each.nodes[0]), unfused=tuple(row), **joined)


def _disjoint(calls: Sequence[_PackedCall]) -> list[_PackedCall]:
    chosen, taken = [], set[Node]()
    for call in calls:
        if taken.isdisjoint(call.nodes):
            taken.update(call.nodes)
            chosen.append(call)
    return chosen


def _search(calls: Collection[_PackedCall], settings: Settings) -> None:
    wanted: dict[tuple[Any, str | None], Counter[Any]] = defaultdict(Counter)
    for call in calls:
        wanted[call.device, call.db][call.workload()] += 1
    varying = {call.workload() for call in calls if call.dynamic}

    def widened(workload: Matmul) -> Matmul:
        return bucket_of(workload) if workload in varying else workload

    for (device, db), counts in wanted.items():
        tune_missing(
            counts, device, db, partial(choice_for, device=device, db=db), widened, **settings.search
        )
