"""Chooses an implementation for a workload once, and keeps it."""

import functools
import logging
import os
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from metasched.database.store import Database, Location, opened
from metasched.errors import InputError, NotTunedError, TuningError
from metasched.hardware import resolve_target
from metasched.paths import default_database
from metasched.runtime.kernel import Kernel
from metasched.tuning.loading import load
from metasched.tuning.tuner import tune
from metasched.workload import Matmul

log = logging.getLogger("metasched")
_silenced = ContextVar("metasched_quiet", default=False)
# One search at a time: two would disturb each other's timings.
_tuning = threading.Lock()
_warned: set[tuple[Matmul, str]] = set()


@dataclass
class _Choice:
    lock: threading.Lock = field(default_factory=threading.Lock)
    kernel: Kernel | None = None
    looked_up_at: int | None = None  # `Database.races_added` at the time
    searched: bool = False


_choices: dict[tuple[Matmul, str, Database | Location], _Choice] = {}
_target = functools.cache(resolve_target)


@contextmanager
def quiet() -> Iterator[None]:
    """Within this, an untuned workload logs no warning."""
    token = _silenced.set(True)
    try:
        yield
    finally:
        _silenced.reset(token)


def tuned_kernel(workload: Matmul, device: str, db: Database | Location, autotune: bool) -> Kernel | None:
    """The database is asked once, and again only after this process has tuned something."""
    db_key = db if isinstance(db, Database) else os.fspath(db or default_database())
    stored = _stored_like(workload.n, workload.k, device, db_key, Database.all_races_added)
    covering = (each for each in stored if each.min_m and each.covers(workload))
    if workload not in stored:
        workload = min(covering, key=lambda each: each.m - (each.min_m or 0), default=workload)
    key = workload, device, db_key
    choice = _choices.get(key) or _choices.setdefault(key, _Choice())
    with choice.lock:
        if choice.looked_up_at != Database.races_added[workload]:
            _look_up(choice, workload, device, db)
        if choice.kernel is None and autotune and not choice.searched:
            choice.searched = True  # even if it fails
            try:
                with _tuning:
                    tune(workload, _target(device), db=db)
            except (TuningError, InputError) as error:
                log.warning("could not tune %s: %s", workload, error)
            _look_up(choice, workload, device, db)
        if choice.kernel is None and not _silenced.get() and (workload, device) not in _warned:
            _warned.add((workload, device))
            log.warning(
                "%s is not tuned for %s; run: %s", workload, device, _tune_command(workload, device, db)
            )
    return choice.kernel


@functools.lru_cache(maxsize=4096)
def _stored_like(n: int, k: int, device: str, db: Database | Location, races_added: int) -> set[Matmul]:
    """For every M at once, so that a new batch size inside a tuned range needs no query."""
    if not isinstance(db, Database) and not Database.exists(db):
        return set()
    with opened(db) as database:
        records = database.best_records(target=_target(device), n=n, k=k)
    return {record.workload for record in records if isinstance(record.workload, Matmul)}


def _look_up(choice: _Choice, workload: Matmul, device: str, db: Database | Location) -> None:
    races = Database.races_added[workload]
    try:
        choice.kernel = load(workload, _target(device), db)
    except NotTunedError:
        choice.kernel = None
    choice.looked_up_at = races


def _tune_command(workload: Matmul, device: str, db: Database | Location) -> str:
    words = ["metasched", "tune", f"{workload.m}x{workload.n}x{workload.k}"]
    for name, value in workload.describe(defaults=False).items():
        if name not in ("kind", "m", "n", "k"):
            words.append(f"--{name.replace('_', '-')}")
            words += [] if value is True else ["+".join(value) if name == "epilogue" else str(value)]
    words += ["--target", device]
    if db is not None:
        words += ["--db", db.name if isinstance(db, Database) else Database.display_name(db)]
    return shlex.join(words)
