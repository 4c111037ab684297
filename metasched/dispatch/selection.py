"""Chooses an implementation for each workload. The source is asked once for each shape of weight."""

import functools
import logging
import os
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from metasched.errors import summary
from metasched.hardware import resolve_target
from metasched.paths import is_server
from metasched.records import Role
from metasched.runtime.kernel import Kernel
from metasched.runtime.source import KernelSource, Tuned, announce_change, change_listeners
from metasched.sources.choosing import Part, parts_of
from metasched.sources.loading import load_part
from metasched.sources.opening import Db, open_source
from metasched.workload import Matmul

MOST_REMEMBERED = 4096  # entries in each of dispatch's tables

log = logging.getLogger("metasched")
silenced = ContextVar("metasched_quiet", default=False)
_target = functools.cache(resolve_target)


@dataclass(frozen=True)
class Choice:
    kernel: Kernel | None = None  # None stands for the arrays' own library
    tuned: bool = False  # so the library, if chosen, won its race


_MISS, _LIBRARY = Choice(), Choice(tuned=True)


def remember(table: dict[Any, Any], key: Any, value: Any) -> Any:
    """Returns the value. A full table starts again."""
    if len(table) >= MOST_REMEMBERED:
        table.clear()
    table[key] = value
    return value


@dataclass
class _WeightShape:
    """What a source holds for one N and K on one device, whatever the M, the dtype and the layout."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    source: KernelSource | None = None  # None until it has been asked, and if it failed
    stored: dict[Matmul, Tuned] | None = None
    parts: dict[Matmul, list[Part]] = field(default_factory=dict)  # of the stored workloads
    choices: dict[tuple[Matmul, range | None], Choice] = field(default_factory=dict)  # for each of those


class _Known:
    sources: dict[Any, KernelSource | None]
    shapes: dict[tuple[Any, ...], _WeightShape]
    searching: threading.Lock  # two searches at once would disturb each other's timings


_known = _Known()
# These outlast `refresh`: a kernel is never unloaded, a failed search is not repeated, nor is a warning.
_kernels: dict[tuple[Any, ...], Kernel] = {}
_searched: dict[tuple[Any, ...], None] = {}
_warned: dict[tuple[Any, ...], None] = {}


def _forget() -> None:
    _known.sources, _known.shapes = {}, {}


def _start_process() -> None:
    """A forked child may have copied locks that another thread held."""
    _forget()
    _known.searching = threading.Lock()


_start_process()
change_listeners.append(_forget)
os.register_at_fork(after_in_child=_start_process)


def refresh() -> None:
    """Makes later calls see what other processes have tuned or bundled, and `$METASCHED_DB` as it is now.

    A CUDA graph keeps the kernels that it captured.
    """
    announce_change()


@contextmanager
def quiet() -> Iterator[None]:
    """Within this, an untuned workload logs no warning."""
    token = silenced.set(True)
    try:
        yield
    finally:
        silenced.reset(token)


def choose(workload: Matmul, device: str, db: Db, autotune: bool, for_tensors: bool = True) -> Choice:
    """Whatever goes wrong with the source or a record, the program goes on with its own library."""
    choice, shape = _stored_choice(workload, device, db)
    baseline = "pytorch" if for_tensors and device == "cpu" else None
    if not choice.tuned and autotune and shape.source:
        with _known.searching:
            if (workload, device, db) not in _searched:
                remember(_searched, (workload, device, db), None)
                try:
                    shape.source.tune(workload, _target(device), baseline)
                except Exception as error:
                    log.warning("could not tune %s: %s", workload, summary(error))
        choice, shape = _stored_choice(workload, device, db)
    if not choice.tuned and shape.source and not silenced.get():
        _warn_of_miss(workload, device, shape.source, db is not None, baseline)
    return choice


def _stored_choice(workload: Matmul, device: str, db: Db) -> tuple[Choice, _WeightShape]:
    key = workload.n, workload.k, device, db
    if (shape := _known.shapes.get(key)) is None:
        if len(_known.shapes) >= MOST_REMEMBERED:
            _known.shapes.clear()
        shape = _known.shapes.setdefault(key, _WeightShape())  # so that threads that race share one lock
    with shape.lock:
        if shape.stored is None:
            shape.source, shape.stored = _ask(db, device, workload)
        stored = _narrowest(shape.stored, workload)
        # Rows that lie apart, as in h[:, -1], can be copied for a kernel that takes them side by side.
        if copied := stored is None and workload.lda is not None:
            stored = _narrowest(shape.stored, replace(workload, lda=None, stride_a=None))
        if stored is None or shape.source is None:
            return _MISS, shape
        if stored not in shape.parts:
            own = _library_has(stored) and stored.epilogue in ((), ("bias",))
            shape.parts[stored] = parts_of(shape.stored[stored], _target(device), own_library=own)
        part = next(each for each in shape.parts[stored] if each.rows is None or workload.m in each.rows)
        if copied and part.gain is not None and part.gain < _seconds_to_copy(workload, device):
            return _LIBRARY, shape
        if (stored, part.rows) not in shape.choices:
            shape.choices[stored, part.rows] = _load(shape.source, part, stored, device)
        return shape.choices[stored, part.rows], shape


def _library_has(workload: Matmul) -> bool:
    """For integers and fp8, our default call does more than NumPy's or PyTorch's."""
    return workload.in_type.is_float and not workload.in_type.scaled


def _seconds_to_copy(workload: Matmul, device: str) -> float:
    """Roughly: a launch or a call, then A's bytes at half of a modest memory's rate."""
    size = workload.batch * workload.m * workload.k * workload.in_type.size
    return 3e-6 + size / (5e9 if device == "cpu" else 1e12)


def _ask(db: Db, device: str, like: Matmul) -> tuple[KernelSource | None, dict[Any, Tuned]]:
    """A source that has failed is not asked again until `refresh`, since each try can take seconds."""
    sources = _known.sources
    try:
        source = sources[db] if db in sources else remember(sources, db, open_source(db))
        found = source.find(_target(device), kind=like.kind, n=like.n, k=like.k) if source else []
    except Exception as error:
        sources[db] = None
        warn_once((summary(error),), f"no tuned kernels are used until metasched.refresh(): {summary(error)}")
        return None, {}
    return source, {each.best.workload: each for each in found}


def _narrowest(stored: dict[Matmul, Tuned], workload: Matmul) -> Matmul | None:
    if workload in stored:
        return workload
    ranges = (each for each in stored if each.min_m and each.covers(workload))
    return min(ranges, key=lambda each: each.m - (each.min_m or 0), default=None)


def _load(source: KernelSource, part: Part, workload: Matmul, device: str) -> Choice:
    if part.call and part.call.role is Role.DEFAULT and _library_has(workload):
        return _LIBRARY
    key = workload, device, repr(part.call), part.record.space, *part.record.decisions.items()
    try:
        kernel = _kernels.get(key) or remember(_kernels, key, load_part(source, part, _target(device)))
    except Exception as error:
        warn_once(key, f"the kernel for {workload} cannot be used, so the library runs it: {summary(error)}")
        return _MISS
    return Choice(kernel, tuned=True)


def warn_once(key: tuple[Any, ...], message: str, unless_quiet: bool = False) -> None:
    if key not in _warned and not (unless_quiet and silenced.get()):
        remember(_warned, key, None)
        log.warning("%s", message)


def _warn_of_miss(
    workload: Matmul, device: str, source: KernelSource, name_source: bool, baseline: str | None
) -> None:
    """Once for a weight, since a program may meet thousands of values of M."""
    key = workload.n, workload.k, workload.dtype, workload.layout[1], device
    if key in _warned:
        return
    if reason := source.why_not(_target(device)):
        warn_once((source.name, device), reason)
        return
    db = source.name if (name_source or is_server(source.name)) and not source.read_only else None
    remedy = f"run: {tune_command(workload, device, db, baseline)}" + ", and bundle again" * source.read_only
    warn_once(key, f"{workload} is not tuned for {device}; {remedy}")


def tune_command(workload: Matmul, device: str, db: str | None, baseline: str | None) -> str:
    words = ["metasched", "tune", f"{workload.m}x{workload.n}x{workload.k}"]
    for name, value in workload.describe(defaults=False).items():
        if name not in ("kind", "m", "n", "k"):
            words.append(f"--{name.replace('_', '-')}")
            words += [] if value is True else ["+".join(value) if name == "epilogue" else str(value)]
    for option, given in {
        "--target": device,
        "--baseline": baseline,
        "--server" if is_server(db) else "--db": db,
    }.items():
        words += [option, given] if given else []
    return shlex.join(words)
