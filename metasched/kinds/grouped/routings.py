"""The routings on which kernels are checked and timed, as the `ids` or `ends` that a kernel is given."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from metasched.measure.cases import Case
from metasched.workload import Experts
from metasched.workload.routed import Routed

# Either side of every height that a tile or a chunk may have.
_EDGES = sorted({size + step for size in (2, 4, 6, 8, 16, 32, 64, 128, 256) for step in (-1, 0, 1)})
_FEWEST_TURNS, _MOST_TURNS = 4, 32


def index_name(workload: Routed) -> str:
    return "ids" if isinstance(workload, Experts) else "ends"


def _as_operand(workload: Routed, ids: Any) -> Any:
    """From each slot's group, where -1 is none."""
    if isinstance(workload, Experts):
        return ids.reshape(workload.tokens, workload.top_k).astype(np.int64)
    return np.bincount(ids[ids >= 0], minlength=workload.group_count).cumsum().astype(np.int32)


def _drawn(workload: Routed, chances: Any, random: np.random.Generator) -> Any:
    """Distinct groups for each row, each group with exactly its chance.

    The chances are laid end to end in a random order, and points that are 1 apart pick among them.
    """
    rows, ids = workload.rows[-1], []
    if workload.fan_out == 1:
        return random.choice(len(chances), rows, p=chances / chances.sum())
    step = max(1, (1 << 20) // (len(chances) * workload.fan_out))
    for count in (min(step, rows - first) for first in range(0, rows, step)):
        order = random.random((count, len(chances))).argsort(axis=1)
        points = random.random((count, 1)) * (1 - 1e-6) + np.arange(workload.fan_out)
        places = (chances[order].cumsum(axis=1)[:, None, :] <= points[:, :, None]).sum(axis=2)
        ids.append(np.take_along_axis(order, places, axis=1))
    return np.concatenate(ids).ravel()


def timed_routings(workload: Routed) -> list[Any]:
    """Draws from the workload's routing. Other groups are the busy ones in each, as in a model's layers."""
    random, chances = np.random.default_rng(3), np.array(workload.chances)
    turns = int(np.clip(2 * workload.group_count / workload.busy_groups, _FEWEST_TURNS, _MOST_TURNS))
    return [
        _as_operand(workload, _drawn(workload, random.permutation(chances), random)) for _ in range(turns)
    ]


def checked_routings(workload: Routed) -> Iterator[tuple[str, Any]]:
    """Those on which kernels go wrong, each with its name. The first is uniform, and the last hostile."""
    random, groups, slots = np.random.default_rng(4), workload.group_count, workload.slots
    uniform = _drawn(workload, np.full(groups, workload.fan_out / groups), random)
    yield "uniform routing", _as_operand(workload, uniform)
    yield "every row in the last group", _as_operand(workload, np.full(slots, groups - 1))
    yield "every other group empty", _as_operand(workload, uniform // 2 * 2)
    yield "no row in any group", _as_operand(workload, np.full(slots, -1))
    for counts in _edge_counts(groups, slots):
        ids = np.full(slots, -1)
        ids[: sum(counts)] = random.permutation(groups)[: len(counts)].repeat(counts)
        name = f"groups of {', '.join(map(str, counts))} rows"
        yield name, _as_operand(workload, random.permutation(ids))
    if isinstance(workload, Experts):
        # Cut to 32 bits, the last two would name the first expert.
        outside = np.resize([groups, -1, groups + 1, 2**32, -(2**63)], len(uniform[::2]))
        uniform[::2] = outside
        yield "ids outside the experts", _as_operand(workload, uniform)
    else:
        falling = np.resize([slots // 2, slots // 4, -1, slots - 1, -(2**31)], groups)
        yield "ends that fall", falling.astype(np.int32)
        past = np.resize([slots // 3, slots + 1, 2**31 - 1], groups + 1)[groups < 2 :][:groups]
        yield "ends past M", past.astype(np.int32)


def checked_sizes(workload: Routed) -> list[int]:
    """A range is also checked at its least rows, and at an odd number inside."""
    rows = workload.rows
    return sorted({rows[0], min((rows[0] + rows[-1]) // 2 | 1, rows[-1]), rows[-1]}, reverse=True)


def routings_of_case(workload: Routed, case: Case, rows: int) -> list[tuple[str, Any]]:
    """All on which a case is run at one of `checked_sizes`, with the names that faults give them."""
    if not case.draws["a"].integers:
        found = [("the timed routing", timed_routings(workload.at(rows))[0])]
    else:
        found = list(checked_routings(workload.at(rows)))
        # Of the others, only the hostile one depends on where the rows end.
        found = found if rows == workload.rows[-1] else [found[0], found[-1]]
    size = f", at {rows} rows" * (len(workload.rows) > 1)
    return [(f"{case.name} inputs with {name}{size}", routing) for name, routing in found]


def bounds_of(ends: Any, rows: int) -> Any:
    """Where each group starts, and where the last one ends, whatever `ends` holds."""
    return np.maximum.accumulate(np.clip(np.concatenate([[0], ends]), 0, rows))


def _edge_counts(groups: int, slots: int) -> Iterator[list[int]]:
    """As many of the edges in each routing as its groups and rows allow."""
    counts: list[int] = []
    for edge in (each for each in _EDGES if each <= slots):
        if len(counts) == groups or sum(counts) + edge > slots:
            yield counts
            counts = []
        counts.append(edge)
    yield counts
