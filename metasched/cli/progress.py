"""Shows a search on stderr: one live line on a terminal, and otherwise a plain line for each trial."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from metasched.cli.output import duration, note, ratio

if TYPE_CHECKING:
    from metasched.tuning.results import Progress


def _standing(progress: "Progress") -> str:
    best, baseline = progress.best_seconds, progress.baseline
    if best is None:
        return "no working kernel yet"
    text = f"best {duration(best)}, {progress.workload.flops / best / 1e12:.4g} TFLOPS"
    return text + (f", {ratio(baseline.seconds / best)} {baseline.name}" if baseline else "")


@contextmanager
def show_progress(
    title: str, budget: int | None, every_trial: bool = True, name_workloads: bool = False
) -> Iterator[Callable[["Progress"], None]]:
    def count(progress: "Progress") -> str:
        return f"{progress.trials}/{budget}" if budget else str(progress.trials)

    def name(progress: "Progress") -> str:
        return f"{progress.workload}: " * name_workloads

    def print_line(progress: "Progress") -> None:
        if (trial := progress.trial) and (every_trial or trial.error):
            outcome = f"{trial.status} ({trial.error})" if trial.error else f"ok {duration(trial.seconds)}"
            which = f"{name(progress)}trial {count(progress)} (id {trial.id}, {trial.space})"
            note(f"{which}: {outcome}; {_standing(progress)}")

    if not sys.stderr.isatty():
        note(f"tuning {title}")
        yield print_line
        return

    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.SpinnerColumn(),
        rich.BarColumn(bar_width=12),
        rich.TimeElapsedColumn(),
        rich.TextColumn("{task.description}", markup=False),
    )
    note(f"tuning {title}")
    with rich.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4
    ) as display:
        task = display.add_task("starting", total=budget)

        def update(progress: "Progress") -> None:
            failed = f", {progress.failures} failed" * bool(progress.failures)
            text = f"{name(progress)}{count(progress)} trials{failed}, {_standing(progress)}"
            text += " (re-timing)" * (progress.phase == "racing")
            display.update(task, completed=progress.trials, description=text)

        yield update
