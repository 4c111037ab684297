"""Tunes the workloads that a PyTorch program needs."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from metasched.dispatch.selection import Choice, remember
from metasched.durations import parse_seconds
from metasched.errors import InputError, MetaschedError, summary
from metasched.hardware import resolve_target
from metasched.integers import whole_number
from metasched.paths import default_database, is_bundle, is_server
from metasched.sources.opening import open_source
from metasched.tuning.results import ManyResults, TuneResult
from metasched.workload import Matmul
from metasched.workload.derived import buckets

Tokens = int | range | Iterable[int | range]

_SHARE_FOR_A_RACE = 0.08  # of a workload's part of the time; a heat and the checks come on top

log = logging.getLogger("metasched")
_searched: dict[tuple[Any, ...], None] = {}
_searching = threading.Lock()  # two searches at once would disturb each other's timings


def lasting_location(db: str | os.PathLike[str] | None) -> str | None:
    """A name for `db` that means the same from any working folder. None stays the default database."""
    if db is None:
        default = default_database()
        return None if (found := lasting_location(default)) == default else found
    if not isinstance(db, str | os.PathLike):
        raise InputError(f"db is the path or URL of a database or a bundle, not {db!r}")
    name = os.fspath(db).removeprefix("sqlite:///")
    no_path = "://" in name or "?" in name or name == ":memory:"
    return os.fspath(db) if no_path else os.path.abspath(os.path.expanduser(name))


def token_ranges(tokens: Tokens) -> list[range]:
    """A range with a step stands for its values."""
    whole = isinstance(tokens, range) and tokens.step == 1
    given = [tokens] if whole or isinstance(tokens, str) or not isinstance(tokens, Iterable) else list(tokens)
    found = []
    for each in given:
        if isinstance(each, range) and each and each.step == 1:
            found.append(range(whole_number("tokens", each[0]), each[-1] + 1))
        elif isinstance(each, range | str):
            raise InputError(f"tokens is values or a range, as in [1, 16] or range(1, 4097), not {tokens!r}")
        else:
            found.append(range(value := whole_number("tokens", each), value + 1))
    if not found:
        raise InputError("tokens is empty; leave it out to tune for the example inputs")
    return found


def takes_a_range(workload: Matmul) -> bool:
    return workload.batch == 1 and not workload.transposed("a")


def over(tokens: Iterable[range], workload: Matmul) -> list[Matmul]:
    """The workloads that serve these numbers of rows."""
    if not takes_a_range(workload):
        return [workload]
    return [each for rows in tokens for each in buckets(replace(workload, min_m=rows[0], m=rows[-1]))]


def bucket_of(workload: Matmul) -> Matmul:
    """The range of M around this one that a search for every M would give one kernel."""
    dense = replace(workload, lda=None) if takes_a_range(workload) else workload
    return next(each for each in over([range(1, 16 * workload.m + 1)], dense) if each.covers(dense))


def check_options(options: Mapping[str, Any]) -> None:
    """Raises now what a search would raise later."""
    from metasched.tuning.options import SearchOptions

    SearchOptions.checked(**options)


def tune_all(counts: Mapping[Any, int], device: Any, db: str | None, **options: Any) -> ManyResults:
    """`options` are those of `Tuner.tune_many`. A bundle or a server is only looked into."""
    if is_bundle(location := db or default_database()) or is_server(location):
        return _already_tuned(counts, str(device), db)
    from metasched.tuning.tuner import Tuner

    options = {"baseline": None if options.get("timing") == "back-to-back" else "pytorch"} | options
    if seconds := parse_seconds("time", options.get("time")):
        # Races of the usual length would use up a short budget on the first few workloads.
        options = {"race_time": _SHARE_FOR_A_RACE * seconds / max(1, len(counts))} | options
    with Tuner(str(device), db) as tuner:
        refused = {}
        for workload in counts:
            try:
                tuner.check(workload)
            except InputError as error:  # one that is too large must not cost the others their search
                refused[workload] = str(error)
        outcome = tuner.tune_many({each: counts[each] for each in counts if each not in refused}, **options)
    return ManyResults(dict(counts), outcome.results, {**outcome.failures, **refused}, outcome.elapsed)


def tune_missing(
    counts: Mapping[Matmul, int],
    device: Any,
    db: str | None,
    choice: Callable[[Matmul], Choice],
    widen: Callable[[Matmul], Matmul],
    **options: Any,
) -> None:
    """Tunes what `widen` makes of each miss. A search that fails is logged, and not repeated."""
    with _searching:
        wanted: Counter[Matmul] = Counter()
        for workload, count in counts.items():
            if not choice(workload).tuned and (widen(workload), device, db) not in _searched:
                wanted[widen(workload)] += count
        if not wanted:
            return
        if is_server(db or default_database()):
            _submit(wanted, device, db)
            return
        try:
            failures = tune_all(wanted, device, db, **options).failures
        except Exception as error:
            failures = dict.fromkeys(wanted, summary(error))
        for failed, reason in failures.items():
            remember(_searched, (failed, device, db), None)
            log.warning("could not tune %s: %s", failed, reason)


def _submit(workloads: Iterable[Matmul], device: Any, db: str | None) -> None:
    """Queues each search on the server, once, and does not wait for it."""
    for workload in workloads:
        remember(_searched, (workload, device, db), None)
        try:
            open_source(db).tune(workload, resolve_target(str(device)), "pytorch")
        except MetaschedError as error:
            log.warning("could not tune %s: %s", workload, error)


def _already_tuned(counts: Mapping[Any, int], device: str, db: str | None) -> ManyResults:
    source, target, results = open_source(db), resolve_target(device), {}
    for workload in counts:
        for found in source.find(target, workload):
            trials = found.race.trials if found.race else 0
            results[workload] = TuneResult(workload, target, found.best, found.race, trials, 0, "trials", 0.0)
    reason = source.why_not(target) or f"{source.name} does not hold it"
    return ManyResults(dict(counts), results, {each: reason for each in counts if each not in results}, 0.0)
