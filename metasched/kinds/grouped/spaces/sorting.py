"""From a caller's `ends` or `ids`, whatever they hold, to runs of rows that all lie inside the operands."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from metasched.codegen.emit import Expr, cpu_loop, when
from metasched.kinds.grouped.spaces.loops import array, i64, named, put


def bounds_of(ends: Any, groups: int, m: Expr) -> Any:
    """`bounds[g]` is where group g starts. An end is raised to the one before it, and cut at M."""
    bounds = array(groups + 1, "int64")
    put(bounds, 0, 0)
    with cpu_loop(groups) as group:
        put(bounds, group + 1, tirx.min(tirx.max(i64(ends[group]), bounds[group]), m))
    return bounds


@dataclass(frozen=True)
class Sorted:
    bounds: Any
    slots: Any  # for each sorted row, its place in `ids`
    experts: Any  # for each place in `ids`, its expert


def sort_by_expert(ids: Any, experts: int, slots: Expr, most_slots: int) -> Sorted:
    """A stable counting sort. Ids that name no expert go to one more group, which nobody reads."""
    found = Sorted(array(experts + 3, "int64"), array(most_slots, "int32"), array(most_slots, "int32"))
    bounds = found.bounds
    with cpu_loop(experts + 3) as group:
        put(bounds, group, 0)
    with cpu_loop(slots) as slot:
        # Each id is read once, so even a caller that changes them meanwhile cannot spoil the counts.
        given = named(ids[slot])
        expert = named(tirx.Select(tirx.all(given >= 0, given < experts), given, i64(experts)))
        put(found.experts, slot, expert)
        put(bounds, expert + 2, bounds[expert + 2] + 1)
    with cpu_loop(experts) as group:
        put(bounds, group + 2, bounds[group + 2] + bounds[group + 1])
    # Now `bounds[e + 1]` is where e starts. Placing e's rows moves it to where e + 1 starts.
    with cpu_loop(slots) as slot:
        cursor = named(i64(found.experts[slot]) + 1)
        put(found.slots, bounds[cursor], slot)
        put(bounds, cursor, bounds[cursor] + 1)
    return found


@dataclass(frozen=True)
class Chunk:
    """Sorted rows that are multiplied together, as runs of one group each. An empty group has no run."""

    first: Expr
    rows: Expr
    _runs: Any
    _run_count: Expr

    @contextmanager
    def runs(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Each one's group, first row in the chunk, and rows."""
        with cpu_loop(self._run_count) as run:
            group, first, rows = (named(self._runs[3 * run + field]) for field in range(3))
            yield group, first, rows


@contextmanager
def chunks(bounds: Any, groups: int, size: int) -> Iterator[Chunk]:
    """Going `size` rows at a time keeps the temporaries small, and in the caches."""
    runs, found, total = array(3 * min(groups, size), "int64"), array(1, "int64"), named(bounds[i64(groups)])
    with cpu_loop((total + size - 1) // size) as index:
        first = index * size
        rows = named(tirx.min(total - first, i64(size)))
        put(found, 0, 0)
        with cpu_loop(groups) as group:
            start = named(tirx.max(bounds[group] - first, i64(0)))
            count = named(tirx.min(bounds[group + 1] - first, rows) - start)
            with when(count > 0):
                for field, value in enumerate((group, start, count)):
                    put(runs, 3 * found[i64(0)] + field, value)
                put(found, 0, found[i64(0)] + 1)
        yield Chunk(first, rows, runs, named(found[i64(0)]))
