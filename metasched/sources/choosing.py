"""Reads off a race what should run: a generated kernel or the library, for each part of a range of M."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from metasched.baselines import baselines_of, library_version
from metasched.records import Race, RaceEntry, Record, Role, VendorCall
from metasched.runtime.source import Tuned
from metasched.target import Target
from metasched.workload.operand import ROWS

log = logging.getLogger("metasched")


@dataclass(frozen=True)
class Part:
    rows: range | None  # the values of M that it serves; None for a workload without a range
    record: Record  # the generated kernel, which stands in if the library cannot be loaded
    call: VendorCall | None = None  # the library's, if that is to run
    gain: float | None = None  # the seconds that it saves over the library's default call


def parts_of(tuned: Tuned, device: Target, own_library: bool = False) -> list[Part]:
    """`own_library` is for a caller that has a library of its own, which need not pass our checks."""
    if (race := tuned.race) is None:
        return [Part(tuned.best.workload.run_time_extents.get(ROWS), tuned.best)]
    workload, raced = tuned.best.workload, race.versions.get("vendor", "")
    if baselines_of(workload).SPACE or not any(part.call for part in parts_with(tuned, raced, own_library)):
        return parts_with(tuned, raced, own_library)
    if (library := library_version(device, like=raced)) != raced:
        log.warning(
            "%s: %s won the race, but this machine has %s; using %s until `metasched tune` races again",
            *(workload, raced, library or "no such library"),
            "its default call" if race.winning_call(library) else "the best generated kernel",
        )
    return parts_with(tuned, library, own_library)


def parts_with(tuned: Tuned, library: str | None, own_library: bool = False) -> list[Part]:
    """The choice on a machine with this version of the library."""
    best, race = tuned.best, tuned.race
    rows = best.workload.run_time_extents.get(ROWS)
    if race is None or not race.fastest(Role.GENERATED):
        return [Part(rows, best)]
    if not baselines_of(best.workload).may_serve(best.workload, best.target):
        library = None
    if own_library:
        entries = (
            replace(each, verified=True) if each.role is Role.DEFAULT else each for each in race.entries
        )
        race = replace(race, entries=tuple(entries))
    records = {best.id: best, **tuned.others}

    def part(stretch: range | None, ends: Sequence[int | None]) -> Part:
        there = _between(race, ends)
        ours, theirs = there.fastest(Role.GENERATED), there.fastest(Role.DEFAULT)
        assert ours is not None and ours.trial_id is not None
        gain = theirs.seconds - ours.seconds if theirs else None
        return Part(stretch, records.get(ours.trial_id, best), there.winning_call(library), gain)

    if rows is None or not race.points:
        return [part(rows, [None])]
    ends = [*race.points, rows[-1]]
    found = [part(range(ends[0], ends[0] + 1), ends[:1])]
    for low, high in itertools.pairwise(ends):
        if high - low > 1:
            found.append(part(range(low + 1, high), [low, high]))
        found.append(part(range(high, high + 1), [high]))
    return _merged(found)


def _between(race: Race, ends: Sequence[int | None]) -> Race:
    """The race with the times to expect between these values of M, or at one.

    No M in between was timed. So a kernel counts as no better against the library than at its worse end.
    """
    entries = [each for each in race.entries if each.role is not Role.PADDED]
    library = [each for each in entries if each.role is Role.DEFAULT] or entries
    scales = [min(each.seconds_at(m) for each in library) for m in ends]

    def expected(entry: RaceEntry) -> float:
        worst = max(entry.seconds_at(m) / (scale or 1) for m, scale in zip(ends, scales, strict=True))
        return worst * (min(scales) or 1)

    return replace(race, entries=tuple(replace(each, seconds=expected(each)) for each in entries))


def _merged(parts: list[Part]) -> list[Part]:
    merged = []
    for _, group in itertools.groupby(parts, lambda part: part.call or part.record.id):
        alike = list(group)
        stretches = [part.rows for part in alike if part.rows]
        gain = min((part.gain for part in alike if part.gain is not None), default=None)
        merged.append(replace(alike[-1], rows=range(stretches[0][0], stretches[-1][-1] + 1), gain=gain))
    return merged
