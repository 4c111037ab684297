"""What the page shows, as plain data for its script."""

import math
from collections.abc import Sequence
from typing import Any

from metasched.baselines import baselines_of
from metasched.database.histories import History, Results
from metasched.records import Race, Role, Status, Timing
from metasched.target import Target
from metasched.tuning.roofline import multiplied_type
from metasched.workload import Workload
from metasched.workload.operand import ROWS

Json = dict[str, Any]
# They bound the page's size, however long a search ran.
_MOST_DOTS, _MOST_MESSAGES, _MESSAGE_LENGTH = 160, 3, 400


def target_name(target: Target) -> str:
    """With all that tells targets apart. A GPU's usual name leaves out its multiprocessors."""
    if target.kind == "cpu":
        return str(target)
    return f"cuda: {target.model} ({target.arch}, {target.cores} multiprocessors)"


def shortened(message: str) -> str:
    return message[:_MESSAGE_LENGTH] + "…" * (len(message) > _MESSAGE_LENGTH)


def row_of(results: Results) -> Json:
    summary, best, workload = results.summary, results.best, results.summary.workload
    baseline, baselines = best.baseline if best else None, baselines_of(workload)
    return {
        "key": results.key,
        "workload": str(workload),
        "dtype": dtype.name if (dtype := multiplied_type(workload)) else None,
        "target": target_name(summary.target),
        "flops": workload.flops,
        "bytes": workload.bytes_moved,
        "trials": summary.trials,
        "failures": summary.trials - summary.by_status.get(Status.OK, 0),
        "unverified": summary.unverified,
        "seconds": _rounded(best.seconds) if best else None,
        "timing": best and Timing.of(best.method).phrase,
        "provisional": best and best.provisional,
        "space": best and best.space,
        "record": best and best.id,
        "label": baselines.LABEL,
        "library": baselines.SPACE is None,  # its baseline is a vendor's library, and not a kernel of ours
        "vendor": baseline and baseline.name,
        "vendorSeconds": _rounded(baseline.seconds) if baseline else None,
    }


def details_of(results: Results) -> Json:
    best, past = results.best, results.history
    assert past is not None
    return {
        **_search(past, Timing.of(best.method) if best else None),
        "failures": _failures(past),
        "race": past.race and _race(past.race, results.summary.workload),
        "winner": best
        and {
            "id": best.id,
            "space": best.space,
            "decisions": list(best.decisions.items()),
            "method": best.method,
            "strategy": best.strategy,
            "stored": best.created_at.isoformat(timespec="seconds"),
        },
    }


def _search(past: History, winners: Timing | None) -> Json:
    """Only trials that were timed alike share a curve: as the winner was, or else as the latest."""
    passed = [(number, *each) for number, each in enumerate(past.times, 1) if each]
    used = [timing for _, _, timing in passed]
    shown = winners if winners in used or not used else used[-1]
    timed = [
        (number, seconds)
        for number, each, timing in passed
        if timing is shown and (seconds := _rounded(each))
    ]
    return {
        "trials": len(past.times),
        "timing": shown and shown.phrase,
        "unlike": sum(timing is not shown for timing in used),
        "steps": _thinned(_improvements(timed)),
        "dots": _thinned(timed),
    }


def _rounded(seconds: float | None) -> float | None:
    """None for what a logarithmic axis or JSON cannot show."""
    return float(f"{seconds:.6g}") if seconds and 0 < seconds < math.inf else None


def _improvements(timed: Sequence[tuple[int, float]]) -> list[tuple[int, float]]:
    steps: list[tuple[int, float]] = []
    for number, seconds in timed:
        if not steps or seconds < steps[-1][1]:
            steps.append((number, seconds))
    return steps


def _thinned(points: Sequence[tuple[int, float]]) -> list[tuple[int, float]]:
    """Evenly, and with the first and the last."""
    if len(points) <= _MOST_DOTS:
        return list(points)
    return [points[index * (len(points) - 1) // (_MOST_DOTS - 1)] for index in range(_MOST_DOTS)]


def _failures(past: History) -> list[Json]:
    causes: dict[str, Json] = {}
    for status, message, count in past.failures:
        cause = causes.setdefault(status, {"status": status, "count": 0, "messages": []})
        cause["count"] += count
        if message and len(cause["messages"]) < _MOST_MESSAGES:
            cause["messages"].append([shortened(message), count])
    return sorted(causes.values(), key=lambda cause: -cause["count"])


def _race(race: Race, workload: Workload) -> Json:
    entries = [
        {
            "name": entry.vendor.name if entry.vendor else None,
            "id": entry.trial_id,
            "seconds": seconds,
            "backToBack": _rounded(entry.back_to_back_seconds),
        }
        for entry in sorted(race.entries, key=lambda entry: entry.seconds)
        if (seconds := _rounded(entry.seconds))
    ]
    return {
        "timing": race.timing.phrase,
        "method": race.method,
        "entries": entries,
        "byM": _by_m(race, workload),
    }


def _by_m(race: Race, workload: Workload) -> list[tuple[int, float | None, float | None]]:
    """Of a range, at each M that was raced: the times of the fastest generated kernel and of the baseline."""

    def least(role: Role, m: int) -> float | None:
        return _rounded(min((each.seconds_at(m) for each in race.entries if each.role is role), default=None))

    rows = workload.run_time_extents.get(ROWS)
    points = [*race.points, rows[-1]] if rows and race.points else []
    return [(m, least(Role.GENERATED, m), least(Role.DEFAULT, m)) for m in points]
