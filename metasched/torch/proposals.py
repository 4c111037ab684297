"""Proposes changes to a model: from a run of it, or from what a database or a bundle holds."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from metasched.errors import NotTunedError
from metasched.hardware import resolve_target
from metasched.sources.opening import open_source
from metasched.torch.changes import Change
from metasched.torch.searching import over
from metasched.torch.survey import Layers, Survey, Use, can_join, use_of

# An example with more numbers of rows than this, such as generation without a cache, is tuned as a range.
_MOST_EXACT = 4


def _spans(use: Use, tokens: Sequence[range]) -> list[tuple[int, int]]:
    return sorted({(each.min_m or each.m, each.m) for each in over(tokens, use.product)})


def from_survey(seen: Survey, tokens: Sequence[range] | None) -> list[Change]:
    changes = []
    for use, calls in seen.rows.items():
        exact = [range(rows, rows + 1) for rows in calls]
        wanted = tokens or (exact if len(exact) <= _MOST_EXACT else [range(min(calls), max(calls) + 1)])
        for least, most in _spans(use, wanted):
            layers = [each for each, rows in seen.layers[use].items() if wanted is not exact or most in rows]
            changes.append(Change(use, layers, least, most, calls))
    return changes


def from_source(
    model: Any, layers: Sequence[Any], tokens: Sequence[range] | None, db: str | None
) -> list[Change]:
    """With their kernels looked up. `tokens` narrows them to those numbers of rows."""
    source = open_source(db)

    @functools.cache
    def on_device(device: Any) -> list[Any]:
        if reason := source.why_not(target := resolve_target(str(device))):
            raise NotTunedError(reason)
        return [each.best.workload for each in source.find(target, kind="matmul")]

    @functools.cache
    def held(use: Use) -> list[tuple[int, int]]:
        product = use.product
        stored = [each for each in on_device(use.device) if (each.n, each.k) == (product.n, product.k)]
        spans = {(each.min_m or each.m, each.m) for each in stored if each.at(1) == product}
        if tokens:
            spans = {(max(low, rows[0]), min(high, rows[-1])) for low, high in spans for rows in tokens}
        return sorted((low, high) for low, high in spans if low <= high)

    def is_held(group: Layers) -> bool:
        try:
            return can_join(group) and (use := use_of(group)) is not None and bool(held(use))
        except NotTunedError:
            return False

    users: dict[Use, list[Layers]] = defaultdict(list)
    for group in [*((layer,) for layer in layers), *_neighbours(model, set(layers), is_held)]:
        casts = (torch.bfloat16, torch.float16) if group[0].weight.dtype == torch.float32 else ()
        for dtype in (None, *(() if group[1:] else casts)):
            if use := use_of(group, dtype):
                users[use].append(group)
    changes = []
    for use, groups in users.items():
        try:
            spans, reason = held(use), f"{source.name} does not hold it"
        except NotTunedError as error:
            spans, reason = [], str(error)
        if not spans and not use.autocast:
            changes.append(Change(use, groups, 1, 1, Counter(), refusal=reason))
        found = {
            (part.least, part.most): part
            for span in spans
            for part in Change(use, groups, *span, Counter()).looked_up(db, "its kernel cannot be used")
        }
        changes += found.values()
    return changes


def _neighbours(model: Any, layers: set[Any], is_held: Any) -> Iterator[Layers]:
    """Runs of sibling layers whose joint product is tuned, which suggests that they share an input."""
    for module in model.modules():
        rest = [each for each in module.children() if each in layers]
        while rest:
            # No layer shares its input with more than a few others.
            runs = (tuple(rest[:length]) for length in range(min(len(rest), 8), 1, -1))
            if group := next(filter(is_held, runs), ()):
                layers -= set(group)
                yield group
            rest = rest[len(group) or 1 :]
