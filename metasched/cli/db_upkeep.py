"""`metasched db export`, `import` and `prune`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from metasched.cli import options as opt
from metasched.cli.db_options import (
    Only,
    OnlyBatch,
    OnlySpace,
    OnlyStatus,
    OnlyTarget,
    Shape,
    open_existing,
    shape_filters,
)
from metasched.cli.output import (
    note,
    print_json,
    printable,
)
from metasched.errors import InputError, MetaschedError

if TYPE_CHECKING:
    from metasched.database import Exported, Imported, Pruned


def export(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Compressed if it ends in .gz; - is stdout.")],
    shape: Shape = None,
    dtype: Only = None,
    out_dtype: Only = None,
    layout: Only = None,
    batch: OnlyBatch = None,
    target: OnlyTarget = None,
    status: OnlyStatus = None,
    space: OnlySpace = None,
    form: Annotated[
        str | None, typer.Option("--format", help="jsonl, or csv for trials only. By default as FILE ends.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """Write the records as JSON Lines, for `db import`, or as CSV."""
    if json and file == "-":
        raise InputError("the records and --json cannot both go to stdout; name a file, or drop --json")
    filters = shape_filters(shape, dtype=dtype, out_dtype=out_dtype, layout=layout, batch=batch)
    filters |= {"target": target, "status": status, "space": space}
    with open_existing(db) as database, _stdout() if file == "-" else nullcontext(file) as out:
        done = database.export_records(out, format=form, overwrite=force, **filters)
    _report(asdict(done), json, f"exported {_results(done)}" + f" to {file}" * (file != "-"))


@contextmanager
def _stdout() -> Iterator[IO[str]]:
    """In UTF-8 whatever the locale. It is flushed here, so that a full disk is not found only at exit."""
    settings: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    try:
        with open(sys.stdout.fileno(), "w", closefd=False, **settings) as out:
            yield out
    except BrokenPipeError:
        raise
    except OSError as error:
        raise MetaschedError(f"cannot write to stdout: {error.strerror}; the export is incomplete") from None


def import_records(
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="From `db export`, or a MetaSchedule folder; - is stdin."),
    ],
    unverified: Annotated[
        bool, typer.Option("--unverified", help="Let no trial be the best until it is checked here.")
    ] = False,
    target: Annotated[
        str | None, typer.Option(help="For a MetaSchedule folder: the device that it was measured on.")
    ] = None,
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """Add the records of an export, or of a MetaSchedule run, that this database lacks."""
    from metasched.database import Database
    from metasched.database.transfer.files import file_path

    path = None if file == "-" else file_path(file)
    if path and not os.path.exists(path):
        raise InputError(f"there is no file or folder {file}; `metasched db export` writes one")
    if path and _is_meta_schedule(path):
        done = _import_meta_schedule(path, db, target)
    elif target is not None:
        raise InputError("an export names its own targets; drop --target, or give it to `db export`")
    else:
        with Database(db) as database:
            done = database.import_records(path or sys.stdin.buffer, trusted=not unverified)
    remarks = {
        "already stored": done.duplicates,
        "restored": done.restored,
        "updated": done.updated,
        "unverified until `metasched tune` checks them": done.unverified,
        "unverified races and library searches left out": done.left_out,
    }
    text = "".join(f"; {count} {remark}" for remark, count in remarks.items() if count)
    _report({"imported": done.imported, **asdict(done)}, json, f"imported {_results(done)}{text}")
    if not any(asdict(done).values()):
        note("warning: it holds no records; if it should, make it again")
    _fail_on(done.problems, done.damaged)


def _is_meta_schedule(path: Path) -> bool:
    if not path.match("database_*.json"):
        return path.is_dir()
    from metasched.meta_schedule.folders import RECORDS, WORKLOADS  # slow to import

    return path.name in (WORKLOADS, RECORDS)


def _import_meta_schedule(path: Path, db: str | None, target: str | None) -> "Imported":
    from metasched.database import Imported
    from metasched.database.transfer.importing import PROBLEMS_KEPT
    from metasched.meta_schedule import import_folder

    found = import_folder(path, db, target)
    return Imported(
        trials=found.imported,
        unverified=found.imported,
        duplicates=found.duplicates,
        damaged=len(found.problems),
        problems=found.problems[:PROBLEMS_KEPT],
    )


def _fail_on(problems: list[str], count: int) -> None:
    for problem in problems:
        note(printable(problem))
    if count:
        more = f" ({count - len(problems)} not shown)" * (count > len(problems))
        raise InputError(
            f"skipped {_counted(count, 'line')}{more}; the rest is stored, and importing again is safe"
        )


def prune(
    shape: Shape = None,
    dtype: Only = None,
    out_dtype: Only = None,
    layout: Only = None,
    batch: OnlyBatch = None,
    target: OnlyTarget = None,
    keep: Annotated[int, typer.Option(help="Trials to keep for each workload and target.")] = 10,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count what would be deleted.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first, even on a terminal.")] = False,
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """Delete all but the best trials of each workload and target. The best record always stays."""
    filters = shape_filters(
        shape, dtype=dtype, out_dtype=out_dtype, layout=layout, batch=batch, target=target
    )

    def losses(pruned: "Pruned") -> str:
        return (
            f"{_counted(pruned.trials, 'trial')} and {_counted(pruned.races, 'race')}, leaving {pruned.kept}"
        )

    with open_existing(db) as database:
        asks = not (yes or dry_run) and sys.stdin.isatty() and sys.stderr.isatty()
        if asks and (plan := database.prune(keep, dry_run=True, **filters)).trials:
            typer.confirm(f"Delete {losses(plan)}?", abort=True, err=True)
        done = database.prune(keep, dry_run=dry_run, **filters)
    _report(asdict(done), json, f"{'would delete' if dry_run else 'deleted'} {losses(done)}")


def _counted(count: int, noun: str, ending: str = "s") -> str:
    return f"{count} {noun}{ending * (count != 1)}"


def _results(done: "Exported | Imported") -> str:
    searches = _counted(done.library_searches, "library search", "es")
    return f"{_counted(done.trials, 'trial')}, {_counted(done.races, 'race')} and {searches}"


def _report(counts: dict[str, Any], json: bool, text: str) -> None:
    if json:
        print_json([counts])
    else:
        note(text)
