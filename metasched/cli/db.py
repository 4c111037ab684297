"""`metasched db`."""

from collections.abc import Iterable
from itertools import chain
from typing import Annotated, Any

import typer

from metasched.cli import db_upkeep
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
    decisions_text,
    duration,
    note,
    number,
    print_json,
    print_table,
    printable,
    ratio,
)
from metasched.errors import MetaschedError, summary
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


@app.command()
def show(
    trial_id: Annotated[int, typer.Argument(metavar="ID", help="From `db list` or `db best`.")],
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """One trial: its decisions, its trace and its generated source."""
    with open_existing(db) as database:
        record = database.trial(trial_id)
    trace, source = _readable_trace(record), _source(record)
    if json:
        print_json([record.to_json() | {"trace": trace, "source": source}])
        return
    facts = {
        "workload": record.workload,
        "target": record.target,
        "status": record.verdict + (f": {record.error}" if record.error else ""),
        "time": record.seconds
        and f"{duration(record.seconds)}, {number(record.tflops)} TFLOPS ({record.method})",
        "space": record.space,
        "decisions": decisions_text(record.decisions),
        "stored": f"{record.created_at:%Y-%m-%d %H:%M:%S %Z} by {record.strategy}",
        "versions": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
    }
    print(f"trial {record.id}")
    print(*(f"  {name + ':':<11}{printable(value)}" for name, value in facts.items() if value), sep="\n")
    print(f"\ntrace:\n{trace}\n\nsource:\n{source or 'not available'}")


app.command()(db_upkeep.export)
app.command("import")(db_upkeep.import_records)
app.command()(db_upkeep.prune)


def _readable_trace(record: Record) -> str:
    from metasched.spaces.base import trace_as_python

    try:
        return trace_as_python(record.workload, record.trace)
    except (RuntimeError, ValueError, TypeError) as error:
        note(f"this TVM cannot replay the trace, so it is shown as stored ({summary(error, 200)})")
        return record.trace


def _source(record: Record) -> str | None:
    from metasched.workers.builder_pool import build_record

    try:
        return build_record(record).source
    except MetaschedError as error:
        note(f"the source cannot be generated: {error}")
        return None
