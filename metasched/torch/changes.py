"""The changes that `optimize` can make to a model, each of which is raced, and kept or put back."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import isqrt
from typing import Any

import torch

from metasched.torch.examples import difference
from metasched.torch.launching import choice_for, in_a_row
from metasched.torch.layers import as_linear, convert, is_linear, revert
from metasched.torch.plans import Plan, SharedInput, Spans
from metasched.torch.survey import Layers, Use, lay_in_a_row
from metasched.torch.timing import Comparison, compare, wall_seconds
from metasched.workload import Matmul

_RACE_SECONDS = 0.1
# A race goes through the layers in turn, as the model does, so that it finds their weights as cold. This
# many bytes outlast any cache.
_SWEEP_BYTES = 256 << 20
_LEAST_SPEEDUP = 1.01


@dataclass(eq=False)
class Change:
    """Our kernels for some layers, at a span of rows."""

    use: Use
    layers: list[Layers]
    least: int
    most: int
    calls: Counter[int]  # in the example, by rows
    refusal: str | None = None  # why it is not made
    kernel: str | None = None
    race: Comparison | None = None

    @property
    def rows_run(self) -> list[int]:
        return sorted(rows for rows in self.calls if self.least <= rows <= self.most)

    @property
    def workloads(self) -> list[Matmul]:
        forward = replace(self.use.product, min_m=self.least, m=self.most)
        if self.least == self.most:
            return [forward, *self.use.backward_workloads(self.most)]
        # The weight's gradient sums over the rows, so no kernel of it serves a range.
        for_input = self.use.backward_workloads(self.most)[
            : bool(self.use.gradients and self.use.gradients[0])
        ]
        for_weight = [
            each for rows in self.rows_run for each in self.use.backward_workloads(rows)[len(for_input) :]
        ]
        return [forward, *(replace(each, min_m=self.least) for each in for_input), *for_weight]

    def looked_up(self, db: str | None, if_untuned: str) -> list["Change"]:
        """With the kernel or the refusal set. One row has kernels of its own, and so becomes a change."""
        parts = [replace(self, most=1), replace(self, least=2)] if self.least == 1 < self.most else [self]
        for part in parts:
            part._look_up(db, if_untuned)
        return parts

    def _look_up(self, db: str | None, if_untuned: str) -> None:
        choices = [
            choice_for(workload, self.use.device, db)
            for rows in {self.least, isqrt(self.least * self.most), self.most, *self.rows_run}
            for workload in (self.use.product.at(rows), *self.use.backward_workloads(rows))
        ]
        if names := sorted({each.kernel.name for each in choices if each.kernel}):
            self.kernel = ", ".join(names)
        elif not any(each.tuned for each in choices):
            self.refusal = if_untuned
        elif self.use.joined:  # one wide product of PyTorch's may still beat several narrow ones
            self.kernel = "PyTorch's kernel"
        else:
            self.refusal = "PyTorch's own call won the search"


def _merged(spans: Iterable[tuple[int, int]]) -> Spans:
    found: list[tuple[int, int]] = []
    for least, most in sorted(spans):
        if found and least <= found[-1][1] + 1:
            found[-1] = found[-1][0], max(most, found[-1][1])
        else:
            found.append((least, most))
    return tuple(found)


def apply(changes: Iterable[Change], layers: Iterable[Any], db: str | None) -> None:
    """Makes exactly these changes to these layers. One that no change names is PyTorch's own again."""
    spans: dict[Any, dict[str, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    groups: dict[Layers, bool] = {}
    for change in changes:
        role = "shared" if change.use.joined else "training" if change.use.gradients else "inference"
        for group in change.layers:
            for layer in group:
                spans[layer][role].append((change.least, change.most))
            if change.use.joined:
                groups[group] = bool(change.calls)
    places: dict[Any, tuple[SharedInput, int]] = {}
    for group, observed in groups.items():
        shared = SharedInput(
            [each._parameters for each in group], _merged(spans[group[0]]["shared"]), observed
        )
        places |= {layer: (shared, place) for place, layer in enumerate(group)}
    for layer in layers:
        if (found := spans.get(layer)) is None:
            revert(layer)
            continue
        plan = Plan(
            as_linear(layer).shape[1],
            is_linear(layer),
            _merged(found["inference"]),
            _merged(found["training"]),
            anywhere=_merged(span for each in found.values() for span in each),
        )
        plan.shared, plan.place = places.get(layer, (None, 0))
        convert(layer, db, plan)


def lay_out(change: Change, model: Any) -> None:
    """Puts the weights of layers that share an input in a row, unless that would untie one."""
    owners = Counter(
        each.data_ptr()
        for each in (*model.parameters(), *model.buffers())
        if type(each) in (torch.Tensor, torch.nn.Parameter) and each.layout == torch.strided
    )
    change.layers = list(change.layers)  # other spans share the list
    for group in list(change.layers):
        rows = [[each.weight for each in group], [each.bias for each in group if each.bias is not None]]
        if any(
            owners[each.data_ptr()] > 1 or (each.is_cpu and each.is_shared()) for each in rows[0] + rows[1]
        ):
            change.layers.remove(group)
            continue
        for tensors in rows:
            if tensors and not in_a_row(tensors):
                lay_in_a_row(tensors)
    if not change.layers:
        change.refusal = "their weights share memory with other tensors"


def tolerance_if(narrow: bool) -> float:
    """Both sides round each layer's result alike, but their sums run in different orders."""
    return 0.05 if narrow else 1e-3


def tolerance(uses: Iterable[Use]) -> float:
    return tolerance_if(any(use.dtype.itemsize == 2 or use.product.precision for use in uses))


def race(change: Change, others: Sequence[Change], db: str | None) -> list[Change]:
    """Times the layers alone, with the change and with only `others`, at both ends of its span.

    A span that gains at one end only is cut in two, and both halves are returned.
    """
    ends = [_race_at(rows, change, others, db) for rows in sorted({change.least, change.most})]
    parts = [change]
    if len({isinstance(each, str) for each in ends}) > 1:
        middle = isqrt(change.least * change.most)
        parts = [replace(change, most=middle), replace(change, least=middle + 1)]
    for part, outcome in zip(parts, ends, strict=False):
        if isinstance(outcome, str):
            part.refusal = outcome
        else:
            part.race = outcome
    return parts


def _race_at(rows: int, change: Change, others: Sequence[Change], db: str | None) -> Comparison | str:
    use = change.use
    groups = change.layers[: 1 + _SWEEP_BYTES // use.product.bytes_moved]
    layers = [layer for group in groups for layer in group]
    x = torch.randn(rows, use.product.k, dtype=use.dtype, device=use.device)
    x.requires_grad_(bool(use.gradients and use.gradients[0]))

    def call(layer: Any) -> Sequence[Any]:
        y = layer.forward(x)
        if use.gradients is None:
            return [y]
        needed = [each for each in (x, *layer.parameters()) if each.requires_grad]
        return [y, *torch.autograd.grad(y, needed, y.detach())]

    def sweep() -> None:
        for layer in layers:
            call(layer)

    def seconds(changes: Sequence[Change]) -> float:
        apply(changes, layers, db)
        return wall_seconds(sweep, [use.device])

    sides, results = (others, [*others, change]), []
    casts = torch.autocast(use.device.type, use.dtype if use.autocast else None, enabled=use.autocast)
    try:
        with torch.set_grad_enabled(use.gradients is not None), casts:
            for side in sides:
                apply(side, layers, db)
                results.append([each.detach() for layer in groups[0] for each in call(layer)])
            if (error := difference(*results)) > tolerance([use]):
                return f"its results differed from PyTorch's by {error:.1e}"
            results.clear()
            outcome = compare(lambda: seconds(sides[0]), lambda: seconds(sides[1]), _RACE_SECONDS)
    finally:
        apply((), layers, db)
    words = f"{outcome.speedup:.2f}x {'the separate calls' if use.joined else 'PyTorch'} in the layer"
    if outcome.speedup < _LEAST_SPEEDUP:
        return words
    if outcome.at_least <= 1:
        return f"{words}, which may be noise"
    return outcome
