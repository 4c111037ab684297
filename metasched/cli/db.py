"""`metasched db`."""

from collections.abc import Iterable
from itertools import chain
from typing import Annotated, Any

import typer

from metasched.cli import db_show, db_upkeep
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
    duration,
    note,
    number,
    print_json,
    print_table,
    ratio,
)
from metasched.records import Record

app = typer.Typer(help="Query, export, import and prune the stored trials.", no_args_is_help=True)


def _print(found: Iterable[Any], json: bool, header: list[str], rows: Any) -> None:
    if json:
        print_json(each.to_json() for each in found)
    elif (first := next(lines := map(rows, found), None)) is not None:
        numeric = ("id", "time", "TFLOPS", "vs vendor", "trials", "ok", "unverified", "races")
        print_table(header, chain([first], lines), numeric)
    else:
        note("no records match")


@app.command()
def best(
    shape: Shape = None,
    dtype: Only = None,
    out_dtype: Only = None,
    layout: Only = None,
    batch: OnlyBatch = None,
    target: OnlyTarget = None,
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """The best generated kernel for each workload and target."""
    filters = shape_filters(shape, dtype=dtype, out_dtype=out_dtype, layout=layout, batch=batch)
    with open_existing(db) as database:
        records = database.best_records(target=target, **filters)

    def row(r: Record) -> list[object]:
        versus = "provisional" if r.provisional else ratio(r.speedup)
        return [r.id, r.workload, r.target, duration(r.seconds), number(r.tflops), versus, r.space]

    _print(records, json, ["id", "workload", "target", "time", "TFLOPS", "vs vendor", "space"], row)


@app.command("list")
def list_trials(
    shape: Shape = None,
    dtype: Only = None,
    out_dtype: Only = None,
    layout: Only = None,
    batch: OnlyBatch = None,
    target: OnlyTarget = None,
    status: OnlyStatus = None,
    space: OnlySpace = None,
    limit: Annotated[int | None, typer.Option(help="At most this many.")] = None,
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """Every trial, failures included."""
    filters = shape_filters(shape, dtype=dtype, out_dtype=out_dtype, layout=layout, batch=batch)

    def row(r: Record) -> list[object]:
        return [
            r.id,
            r.workload,
            r.target,
            r.verdict,
            duration(r.seconds),
            number(r.tflops),
            r.space,
            r.error or "",
        ]

    with open_existing(db) as database:
        records = database.iter_trials(target=target, status=status, space=space, limit=limit, **filters)
        _print(records, json, ["id", "workload", "target", "status", "time", "TFLOPS", "space", "cause"], row)


@app.command()
def stats(
    shape: Shape = None,
    dtype: Only = None,
    out_dtype: Only = None,
    layout: Only = None,
    batch: OnlyBatch = None,
    target: OnlyTarget = None,
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """Trials, failures by cause, and races for each workload and target."""
    filters = shape_filters(shape, dtype=dtype, out_dtype=out_dtype, layout=layout, batch=batch)
    with open_existing(db) as database:
        summaries = database.stats(target=target, **filters)

    def row(s: Any) -> list[object]:
        failures = ", ".join(f"{count} {status}" for status, count in s.by_status.items() if status != "ok")
        checked = s.by_status.get("ok", 0) - s.unverified
        return [s.workload, s.target, s.trials, checked, s.unverified, s.races, failures or "none"]

    _print(summaries, json, ["workload", "target", "trials", "ok", "unverified", "races", "failures"], row)


app.command()(db_show.show)
app.command()(db_upkeep.export)
app.command("import")(db_upkeep.import_records)
app.command()(db_upkeep.prune)
