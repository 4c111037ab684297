"""`metasched plan`."""

import math
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from metasched.cli import options as opt
from metasched.cli.output import duration, number, print_json, print_table, print_text, ratio
from metasched.cli.workloads import rows_from
from metasched.durations import parse_seconds
from metasched.hardware import resolve_target
from metasched.integers import whole_number
from metasched.shape_files import count_workloads
from metasched.tuning.options import DEFAULT_TRIALS

if TYPE_CHECKING:
    from metasched.tuning.planning import Prospect

_USUAL_TOKENS = (1, 16, 2048)
_NOT_FOR_TUNE = ("file", "time", "json")


def plan(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="MODEL_OR_FILE", help=opt.FORMATS)],
    tokens: opt.Tokens = None,
    tp: opt.Tp = 1,
    layers: opt.Layers = "fused",
    hidden_size: opt.HiddenSize = None,
    top_k: opt.TopK = None,
    skip_bad_rows: opt.SkipBadRows = False,
    dtype: opt.DType = None,
    out_dtype: opt.OutDType = None,
    layout: opt.Layout = None,
    batch: opt.Batch = None,
    epilogue: opt.Epilogue = None,
    precision: opt.Precision = None,
    weights: opt.Weights = None,
    scaling: opt.Scaling = None,
    routing: opt.Routing = None,
    invariant: opt.Invariant = False,
    gate: opt.Gate = None,
    norm: opt.Norm = None,
    constant: opt.Constant = False,
    target: opt.Target = "auto",
    trials: Annotated[int, typer.Option(help="For each workload, in the search to plan.")] = DEFAULT_TRIALS,
    time: Annotated[str, typer.Option(help="Limit for measuring the library, heaviest first.")] = "2m",
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """Measure the vendor library, and say what tuning would gain and cost. Searches and stores nothing."""
    whole_number("trials", trials)
    seconds = parse_seconds("time", time) or math.inf
    rows = rows_from((), file, context.params, usual_tokens=_USUAL_TOKENS)
    counts, device = count_workloads(rows), resolve_target(target)

    from metasched.database import Database
    from metasched.tuning import planning

    with Database(db if Database.exists(db) else ":memory:") as database:
        found = {each.workload: each for each in planning.plan(counts, device, database, trials, seconds)}
    prospects = [found[workload] for workload in counts]
    usual = ",".join(map(str, _USUAL_TOKENS)) if rows[0].of_a_model else None
    with redirect_stdout(sys.stderr if json else sys.stdout):
        print_text(f"{device}\n")
        _print_prospects(prospects)
        _print_verdict(prospects, _tune_command(context, file, tokens or usual))
    if json:
        total = planning.totals(prospects)[0]
        print_json(each.to_json(total) | {"target": str(device)} for each in prospects)


def _print_prospects(prospects: "list[Prospect]") -> None:
    from metasched.tuning.planning import totals

    total = totals(prospects)[0]

    def row(each: "Prospect") -> list[object]:
        seconds = each.library.seconds if each.library else None
        return [
            *(each.workload, each.count, duration(seconds), duration(each.floor), each.bound or "-"),
            number(seconds and each.count * seconds / total, ".0%"),
            ratio(each.gain(each.stored)),
            ratio(each.gain(each.expected)),
            number(each.tuning_seconds, ".0f", " s"),
        ]

    header = ["workload", "count", "library", "floor", "bound", "share", "stored", "expect", "tuning"]
    print_table(header, map(row, prospects), set(header) - {"workload", "bound"})
    left_out: dict[str, list[Prospect]] = {}
    for each in prospects:
        if each.problem:
            left_out.setdefault(each.problem, []).append(each)
    for problem, (first, *others) in left_out.items():
        print_text(
            f"not in the total: {first.workload}{f' and {len(others)} more' * bool(others)}: {problem}"
        )


def _print_verdict(prospects: "list[Prospect]", command: str) -> None:
    from metasched.tuning.expectation import START_SECONDS
    from metasched.tuning.planning import totals

    library, stored, expected = totals(prospects)
    print()
    if library:
        names = dict.fromkeys(each.library.name for each in prospects if each.library)
        print_text(f"total:    {duration(library)} with {', '.join(names)}")
        if any(each.stored for each in prospects):
            print_text(f"stored:   {duration(stored)}, {ratio(library / stored)}")
        if any(each.floor for each in prospects):
            print_text(f"expected: {duration(expected)}, {ratio(library / expected)}, an estimate")
        else:
            print_text("expected: unknown, because the peak rates of this device are not listed")
    if cost := sum(each.tuning_seconds or 0 for each in prospects):
        cost += START_SECONDS
        rounded = f"{cost:.0f} s" if cost < 120 else f"{cost / 60:.0f} min"
        print_text(f"tuning:   about {rounded} for the workloads that were measured")
    elif all(each.tuning_seconds == 0 for each in prospects):
        print_text("tuning:   every workload has its trials; a higher --trials searches on")
    print(f"\n{command}")


def _tune_command(context: typer.Context, file: Path, tokens: str | None) -> str:
    """With every option that the user gave here."""
    from metasched.database import Database

    words, given = ["metasched", "tune", "--from", str(file)], context.params | {"tokens": tokens}
    if "://" in (given["db"] or ""):
        given["db"] = Database.display_name(given["db"])  # without its password
    for option in context.command.params:
        if option.name not in _NOT_FOR_TUNE and (value := given[str(option.name)]) != option.default:
            words += option.opts[:1] + ([] if value is True else [str(value)])
    return shlex.join(words)
