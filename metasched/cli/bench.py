"""`metasched bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from metasched.cli import options as opt
from metasched.cli.output import note, number, print_json, print_table, ratio
from metasched.cli.progress import show_progress
from metasched.cli.workloads import rows_from
from metasched.errors import InputError
from metasched.hardware import resolve_target
from metasched.tuning.options import SearchOptions

if TYPE_CHECKING:
    from metasched.tuning.benchmark import Figures


def bench(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help=opt.FORMATS)],
    groups: Annotated[
        list[str] | None, typer.Option("--group", help="Only this group; may be repeated.")
    ] = None,
    tokens: opt.Tokens = None,
    tp: opt.Tp = 1,
    layers: opt.Layers = "fused",
    hidden_size: opt.HiddenSize = None,
    top_k: opt.TopK = None,
    skip_bad_rows: opt.SkipBadRows = False,
    dtype: opt.DType = None,
    layout: opt.Layout = None,
    routing: opt.Routing = None,
    target: opt.Target = "auto",
    strategy: opt.Strategy = None,
    trials: opt.Trials = None,
    trials_per_iter: opt.TrialsPerIter = None,
    timeout: opt.Timeout = None,
    threads: opt.Threads = None,
    seed: opt.Seed = 0,
    spaces: opt.Spaces = None,
    timing: opt.Timing = None,
    baseline: opt.Baseline = None,
    retime: opt.Retime = False,
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """Tune every shape of a file and compare it with the vendor library. Resumes from the database."""
    rows = rows_from((), file, context.params | {"groups": None})  # here those choose among the rows
    known = list(dict.fromkeys(row.group for row in rows if row.group))
    if unknown := [name for name in groups or () if name not in known]:
        raise InputError(f"{file} has no group {unknown[0]!r}; its groups are: {', '.join(known) or 'none'}")
    rows = [row for row in dict.fromkeys(rows) if not groups or row.group in groups]
    budget = SearchOptions.checked(
        strategy,
        trials,
        seed,
        trials_per_iter=trials_per_iter,
        threads=threads,
        timing=timing,
        baseline=baseline,
    )
    device = resolve_target(target)

    from metasched.measure.preflight import check_workload
    from metasched.tuning.benchmark import figures_of
    from metasched.tuning.roofline import Roofline
    from metasched.tuning.tuner import Tuner

    for row in rows:
        check_workload(row.workload, device)
    figures, roofline = [], Roofline.of(device)
    with Tuner(device, db, timeout=timeout) as tuner:
        for index, row in enumerate(rows, 1):
            with show_progress(
                f"{row.workload} ({index}/{len(rows)})", budget.trials, every_trial=False
            ) as progress:
                result = tuner.tune(
                    *(row.workload, strategy, budget.trials, seed),
                    trials_per_iter=trials_per_iter,
                    threads=threads,
                    spaces=spaces or None,
                    progress=progress,
                    timing=timing,
                    baseline=baseline,
                    race_again=retime,
                )
            figures.append(figures_of(result, row.group, roofline))
            note(f"  {ratio(result.speedup)} of the vendor, in {result.elapsed:.1f} s")
    if json:
        print_json(each.to_json() | {"target": str(device)} for each in figures)
    else:
        print(f"{device}\n")
        _print_shapes(figures)
        _print_means(figures)


def _print_shapes(figures: "list[Figures]") -> None:
    def microseconds(seconds: float | None) -> str:
        return number(seconds and seconds * 1e6, ".1f")

    columns = {
        "group": [each.group or "-" for each in figures],
        "workload": [str(each.workload) for each in figures],
        "space": [each.space for each in figures],
        "error": [number(each.relative_error, ".1e") for each in figures],
        "us": [microseconds(each.seconds) for each in figures],
        "TFLOPS": [number(each.tflops) for each in figures],
        "GB/s": [number(each.gigabytes_per_second, ".0f") for each in figures],
        "roofline": [number(each.roofline_fraction, ".0%") for each in figures],
        "vs default": [ratio(each.vs_default) for each in figures],
        "vs best": [ratio(each.vs_library_best) for each in figures],
        "vs padded": [ratio(each.vs_padded) for each in figures],
        "back to back": [ratio(each.back_to_back_vs_default) for each in figures],
        "cold us": [microseconds(each.cold_seconds) for each in figures],
        "cold vs default": [ratio(each.cold_vs_default) for each in figures],
    }
    columns = {name: cells for name, cells in columns.items() if set(cells) != {"-"}}
    print_table(
        list(columns), zip(*columns.values(), strict=True), columns.keys() - {"group", "workload", "space"}
    )


def _print_means(figures: "list[Figures]") -> None:
    from metasched.tuning.benchmark import geometric_mean, grouped

    header = ["geometric mean", "shapes", "vs default", "vs best", "back to back", "cold vs default"]
    ratios = ("vs_default", "vs_library_best", "back_to_back_vs_default", "cold_vs_default")
    rows = (
        [name, len(members), *(ratio(geometric_mean(getattr(each, r) for each in members)) for r in ratios)]
        for name, members in grouped(figures)
    )
    print()
    print_table(header, rows, header[1:])
    losses = sorted(
        (each.vs_default, str(each.workload)) for each in figures if each.vs_default and each.vs_default < 1
    )
    print("\nlosses to the default:" + ("" if losses else " none"))
    for value, workload in losses:
        print(f"  {value:.3f}x  {workload}")
