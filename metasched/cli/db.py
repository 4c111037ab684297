"""`metasched db`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from metasched.cli import options as opt
from metasched.cli.output import decisions_text, duration, note, number, print_json, print_table, ratio
from metasched.errors import MetaschedError, NotADatabaseError, summary
from metasched.records import Record
from metasched.workload import parse_shape

if TYPE_CHECKING:
    from metasched.database import Database

app = typer.Typer(help="Query the stored trials.", no_args_is_help=True)

Shape = Annotated[str | None, typer.Argument(metavar="[MxNxK]", help="Only this shape.")]
Only = Annotated[str | None, typer.Option(help="Only workloads with this.")]
OnlyBatch = Annotated[int | None, typer.Option(help="Only workloads with this.")]
OnlyTarget = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:N, auto, sm_90a, or part of a model's name.")
]


def _open(location: str | None) -> "Database":
    """A query creates no file."""
    from metasched.database import Database

    if Database.exists(location):
        return Database(location)
    if location:
        raise NotADatabaseError(f"there is no database at {location}; `metasched tune` creates one")
    return Database(":memory:")


def _filters(shape: str | None, **others: Any) -> dict[str, Any]:
    return (dict(zip("mnk", parse_shape(shape), strict=True)) if shape else {}) | others


def _print(found: list[Any], json: bool, header: list[str], rows: Any) -> None:
    if json:
        print_json(each.to_json() for each in found)
    elif found:
        numeric = ("id", "time", "TFLOPS", "vs vendor", "trials", "ok", "races")
        print_table(header, map(rows, found), numeric)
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
    filters = _filters(shape, dtype=dtype, out_dtype=out_dtype, layout=layout, batch=batch)
    with _open(db) as database:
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
    status: Annotated[str | None, typer.Option(help="ok, failed, or one kind of failure.")] = None,
    space: Annotated[str | None, typer.Option(help="Only this design space.")] = None,
    limit: Annotated[int | None, typer.Option(help="At most this many.")] = None,
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """Every trial, failures included."""
    filters = _filters(shape, dtype=dtype, out_dtype=out_dtype, layout=layout, batch=batch)
    with _open(db) as database:
        records = database.trials(target=target, status=status, space=space, limit=limit, **filters)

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
    filters = _filters(shape, dtype=dtype, out_dtype=out_dtype, layout=layout, batch=batch)
    with _open(db) as database:
        summaries = database.stats(target=target, **filters)

    def row(s: Any) -> list[object]:
        failures = ", ".join(f"{count} {status}" for status, count in s.by_status.items() if status != "ok")
        return [s.workload, s.target, s.trials, s.by_status.get("ok", 0), s.races, failures or "none"]

    _print(summaries, json, ["workload", "target", "trials", "ok", "races", "failures"], row)


@app.command()
def show(
    trial_id: Annotated[int, typer.Argument(metavar="ID", help="From `db list` or `db best`.")],
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """One trial: its decisions, its trace and its generated source."""
    with _open(db) as database:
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
    print(*(f"  {name + ':':<11}{value}" for name, value in facts.items() if value), sep="\n")
    print(f"\ntrace:\n{trace}\n\nsource:\n{source or 'not available'}")


def _readable_trace(record: Record) -> str:
    from metasched.spaces.base import trace_as_python

    try:
        return trace_as_python(record.workload, record.trace)
    except (RuntimeError, ValueError, TypeError) as error:
        note(f"this TVM cannot replay the trace, so it is shown as stored ({summary(error, 200)})")
        return record.trace


def _source(record: Record) -> str | None:
    from metasched.tuning.loading import build_record

    try:
        return build_record(record).source
    except MetaschedError as error:
        note(f"the source cannot be generated: {error}")
        return None
