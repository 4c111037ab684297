"""Counts the workloads that a program runs."""

import json
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from metasched.workload import Matmul

recordings: list[Counter[Matmul]] = []
_lock = threading.Lock()


@contextmanager
def record(path: str | os.PathLike[str] | None = None) -> Iterator[Counter[Matmul]]:
    """Counts the calls of `metasched.matmul` in every thread, and adds them to a file for `tune --from`."""
    counts: Counter[Matmul] = Counter()
    # Opened first, so that a bad path fails before the program has run.
    with Path(path or os.devnull).open("a") as file:
        with _lock:
            recordings.append(counts)
        try:
            yield counts
        finally:
            with _lock:
                recordings[:] = [each for each in recordings if each is not counts]
            for workload, count in counts.items():
                print(json.dumps({"workload": workload.describe(), "count": count}), file=file)


def note_call(workload: Matmul) -> None:
    if recordings:
        with _lock:
            for counts in recordings:
                counts[workload] += 1
