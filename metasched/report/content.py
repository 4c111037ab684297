"""What the page shows, as plain data for its script."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from metasched.database import Database
from metasched.database.histories import History, history, task_key
from metasched.records import Record, Status, Summary
from metasched.target import Target
from metasched.tuning.roofline import multiplied_type
from metasched.workload import Workload

Json = dict[str, Any]
# They bound the page's size, however long a search ran.
_MOST_DOTS, _MOST_MESSAGES, _MESSAGE_LENGTH = 160, 3, 400


@dataclass(frozen=True)
class Entry:
    """A workload on a target."""

    key: str
    summary: Summary
    best: Record | None

    def row(self) -> Json:
        summary, best, workload = self.summary, self.best, self.summary.workload
        baseline = best.baseline if best else None
        return {
            "key": self.key,
            "workload": str(workload),
            "dtype": dtype.name if (dtype := multiplied_type(workload)) else None,
            "target": str(summary.target),
            "flops": workload.flops,
            "bytes": workload.bytes_moved,
            "trials": summary.trials,
            "failures": summary.trials - summary.by_status.get(Status.OK, 0),
            "unverified": summary.unverified,
            "seconds": _rounded(best.seconds) if best else None,
            "provisional": best and best.provisional,
            "space": best and best.space,
            "vendor": baseline and baseline.name,
            "vendorSeconds": _rounded(baseline.seconds) if baseline else None,
        }


def entries_of(database: Database, target: str | None = None) -> list[Entry]:
    winners = {(record.workload, record.target): record for record in database.best_records(target=target)}
    return [
        Entry(
            task_key(summary.workload, summary.target),
            summary,
            winners.get((summary.workload, summary.target)),
        )
        for summary in database.stats(target=target)
    ]


def details_of(database: Database, workload: Workload, target: Target, best: Record | None) -> Json:
    past = history(database, workload, target)
    timed = [(number, seconds) for number, each in enumerate(past.times, 1) if (seconds := _rounded(each))]
    return {
        "trials": len(past.times),
        "steps": _thinned(_improvements(timed)),
        "dots": _thinned(timed),
        "failures": _failures(past),
        "race": _race(past),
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
            cut = message[:_MESSAGE_LENGTH] + "…" * (len(message) > _MESSAGE_LENGTH)
            cause["messages"].append([cut, count])
    return sorted(causes.values(), key=lambda cause: -cause["count"])


def _race(past: History) -> list[Json]:
    return [
        {"name": entry.vendor.name if entry.vendor else None, "id": entry.trial_id, "seconds": seconds}
        for entry in sorted(past.race.entries if past.race else (), key=lambda entry: entry.seconds)
        if (seconds := _rounded(entry.seconds))
    ]
