"""`metasched tune`."""

import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from metasched.cli import options as opt
from metasched.cli.output import decisions_text, duration, number, print_json, print_table, ratio
from metasched.cli.progress import show_progress
from metasched.cli.workloads import rows_from, with_passes
from metasched.errors import TuningError
from metasched.hardware import resolve_target
from metasched.shape_files import count_workloads
from metasched.tuning.options import SearchOptions
from metasched.workload import Workload

if TYPE_CHECKING:
    from metasched.tuning.results import ManyResults, TuneResult


def tune(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MxNxK]", help="C[M,N] = A[M,K] @ B[K,N]. M may be a range: 1..4096."),
    ] = None,
    file: Annotated[Path | None, typer.Option("--from", help=opt.FORMATS)] = None,
    tokens: opt.Tokens = None,
    skip_bad_rows: opt.SkipBadRows = False,
    dtype: opt.DType = None,
    out_dtype: opt.OutDType = None,
    layout: opt.Layout = None,
    batch: opt.Batch = None,
    epilogue: opt.Epilogue = None,
    precision: opt.Precision = None,
    accumulate: opt.Accumulate = False,
    backward: opt.Backward = False,
    seq_len: opt.SeqLen = None,
    seq_dims: opt.SeqDims = None,
    lda: opt.Pitch = None,
    ldb: opt.Pitch = None,
    ldc: opt.Pitch = None,
    stride_a: opt.Stride = None,
    stride_b: opt.Stride = None,
    stride_c: opt.Stride = None,
    target: opt.Target = "auto",
    strategy: opt.Strategy = None,
    trials: opt.Trials = None,
    trials_per_iter: opt.TrialsPerIter = None,
    time: opt.Time = None,
    timeout: opt.Timeout = None,
    threads: opt.Threads = None,
    seed: opt.Seed = 0,
    spaces: opt.Spaces = None,
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """Search for the fastest kernel for each shape. The same command resumes an interrupted run."""
    rows = rows_from(
        shapes or (),
        file,
        tokens,
        skip_bad_rows,
        dtype=dtype,
        out_dtype=out_dtype,
        layout=layout,
        batch=batch,
        epilogue=epilogue,
        precision=precision,
        accumulate=accumulate or None,
        lda=lda,
        ldb=ldb,
        ldc=ldc,
        stride_a=stride_a,
        stride_b=stride_b,
        stride_c=stride_c,
    )
    counts = count_workloads(with_passes(rows, seq_len, seq_dims, backward))
    settings: dict[str, Any] = {
        "strategy": strategy,
        "trials": trials,
        "seed": seed,
        "time": time,
        "trials_per_iter": trials_per_iter,
        "threads": threads,
        "spaces": spaces or None,
    }
    budget, device = SearchOptions.checked(**settings), resolve_target(target)

    from metasched.tuning.preflight import check_workload
    from metasched.tuning.tuner import Tuner

    for workload in counts:
        check_workload(workload, device)
    many = len(counts) > 1 or file is not None
    title = f"{f'{len(counts)} workloads' if len(counts) > 1 else next(iter(counts))} on {device}"
    with Tuner(device, db, timeout=timeout) as tuner:
        with show_progress(
            title, trials if time else budget.trials, name_workloads=len(counts) > 1
        ) as progress:
            outcome = tuner.tune_many(counts, progress=progress, **settings)
    with redirect_stdout(sys.stderr if json else sys.stdout):
        if many:
            _print_totals(outcome)
        elif outcome.results:
            print(_summary(*outcome.results.values()))
    if json:
        print_json(outcome.to_json())
    if outcome.failures:
        raise TuningError("\n".join(outcome.failures.values()))


def _print_totals(outcome: "ManyResults") -> None:
    def row(workload: Workload, count: int) -> list[object]:
        if (result := outcome.results.get(workload)) is None:
            return [
                workload,
                count,
                *"-----",
                "failed" if workload in outcome.failures else "not reached in time",
            ]
        times = duration(result.best.seconds), duration(result.baseline.seconds if result.baseline else None)
        ending = "" if result.stopped_by in ("trials", "time") else result.stopped_by
        return [workload, count, result.trials, *times, ratio(result.speedup), result.best.id, ending]

    header = ["workload", "count", "trials", "time", "vendor", "gain", "record", ""]
    print_table(header, (row(*pair) for pair in outcome.counts.items()), header[1:-1])
    if (totals := outcome.totals())[0]:
        gains = [result.speedup for result in outcome.results.values() if result.speedup]
        print(
            f"\nweighted total: {duration(totals[0])} against the vendor's {duration(totals[1])}, "
            f"{ratio(totals[1] / totals[0])}; geometric mean {ratio(statistics.geometric_mean(gains))}; "
            f"tuned in {outcome.elapsed:.0f} s"
        )


def _summary(result: "TuneResult") -> str:
    best, baseline = result.best, result.baseline
    versus = f", {ratio(result.speedup)} {baseline.name} ({duration(baseline.seconds)})" if baseline else ""
    ending = {
        "trials": "",
        "time": "; the time is up",
        "exhausted": "; the design space is exhausted",
        "converged": "; it had stopped improving",
    }
    stop = ending[result.stopped_by]
    return (
        f"{result.workload}: {duration(best.seconds)}, {number(best.tflops)} TFLOPS{versus}\n"
        f"  record {best.id}, {best.space}: {decisions_text(best.decisions)}\n"
        f"  {result.trials} trials, {result.new_trials} new, in {result.elapsed:.1f} s{stop}"
    )
