"""`metasched db show`."""

from dataclasses import replace
from typing import Annotated

import typer

from metasched.cli import options as opt
from metasched.cli.db_options import open_existing
from metasched.cli.output import (
    decisions_text,
    duration,
    note,
    number,
    print_json,
    print_text,
    printable,
    ratio,
)
from metasched.errors import MetaschedError, summary
from metasched.records import Race, Record


def show(
    trial_id: Annotated[int, typer.Argument(metavar="ID", help="From `db list` or `db best`.")],
    facts: Annotated[bool, typer.Option("--summary", help="Its time, gain, floor and decisions.")] = False,
    trace: Annotated[bool, typer.Option("--trace", help="Its trace, as Python.")] = False,
    source: Annotated[bool, typer.Option("--source", help="Its generated source.")] = False,
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """One trial: a summary, its trace and its generated source, or only the parts that are named."""
    with open_existing(db) as database:
        screened = database.trial(trial_id)
        record = _as_raced(screened, database.latest_race(screened.workload, screened.target))
    if not (facts or trace or source):
        facts = trace = source = True
    parts = {"trace": _readable_trace(screened)} if trace else dict[str, str | None]()
    parts |= {"source": _source(screened)} if source else {}
    if json:
        print_json([record.to_json() | {"screened_seconds": screened.seconds} | parts])
        return
    if facts:
        _print_summary(record, screened)
    for name, text in parts.items():
        # A part that is asked for alone has no title, so that it can be saved as a file.
        print(f"\n{name}:\n" * (facts + len(parts) > 1) + (text or "not available"))


def _as_raced(record: Record, race: Race | None) -> Record:
    """With its time in the latest race, if it ran there: that is the time which `db best` gives."""
    entry = next((each for each in race.entries if each.trial_id == record.id), None) if race else None
    if race is None or entry is None or record.verdict != "ok":
        return record
    return replace(
        record, seconds=entry.seconds, method=race.method, baseline=race.baseline, provisional=False
    )


def _print_summary(record: Record, screened: Record) -> None:
    library = record.baseline
    facts = {
        "workload": record.workload,
        "target": record.target,
        "status": record.verdict + (f": {record.error}" if record.error else ""),
        "time": record.seconds
        and f"{duration(record.seconds)}, {number(record.tflops)} TFLOPS ({record.method})",
        "library": library
        and f"{duration(library.seconds)} with {library.name}; gain {ratio(record.speedup)}",
        "floor": _floor(record),
        "screened": not record.provisional and duration(screened.seconds),
        "space": record.space,
        "decisions": decisions_text(record.decisions),
        "stored": f"{record.created_at:%Y-%m-%d %H:%M:%S %Z} by {record.strategy}",
        "versions": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
    }
    print(f"trial {record.id}")
    for name, value in facts.items():
        if value:
            print_text(f"  {name + ':':<11}{printable(value)}", indent=13)


def _floor(record: Record) -> str | None:
    from metasched.report.extras import local_roofline
    from metasched.tuning.roofline import multiplied_type

    if not (
        record.seconds and multiplied_type(record.workload) and (roofline := local_roofline(record.target))
    ):
        return None
    least = roofline.least_seconds(record.workload)
    bound = roofline.bound(record.workload)
    return f"{duration(least)}, {least / record.seconds:.0%} of its time; bound by {bound}"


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
