"""`metasched tune`."""

import time as clock
from typing import TYPE_CHECKING, Annotated

import typer

from metasched.cli import options as opt
from metasched.cli.output import decisions_text, duration, note, number, print_json, ratio
from metasched.cli.progress import show_progress
from metasched.hardware import resolve_target
from metasched.tuning.options import DEFAULT_TRIALS_PER_ITER, SearchOptions, strategy_name
from metasched.workload import Matmul, parse_shape

if TYPE_CHECKING:
    from metasched.tuning.results import TuneResult


def tune(
    shapes: Annotated[list[str], typer.Argument(metavar="MxNxK...", help="C[M,N] = A[M,K] @ B[K,N].")],
    dtype: opt.DType = "float32",
    out_dtype: opt.OutDType = None,
    layout: opt.Layout = "nn",
    batch: opt.Batch = 1,
    epilogue: opt.Epilogue = "",
    precision: opt.Precision = None,
    accumulate: opt.Accumulate = False,
    lda: opt.Pitch = None,
    ldb: opt.Pitch = None,
    ldc: opt.Pitch = None,
    stride_a: opt.Stride = None,
    stride_b: opt.Stride = None,
    stride_c: opt.Stride = None,
    target: opt.Target = "auto",
    strategy: opt.Strategy = None,
    trials: opt.Trials = None,
    trials_per_iter: opt.TrialsPerIter = DEFAULT_TRIALS_PER_ITER,
    time: opt.Time = None,
    timeout: opt.Timeout = None,
    threads: opt.Threads = None,
    seed: opt.Seed = 0,
    spaces: opt.Spaces = None,
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """Search for the fastest kernel for each shape. The same command resumes an interrupted run."""
    start = clock.monotonic()
    workloads = [
        Matmul(
            *parse_shape(shape),
            batch=batch,
            dtype=dtype,
            out_dtype=out_dtype,
            layout=layout,
            epilogue=epilogue,
            precision=precision,
            accumulate=accumulate,
            lda=lda,
            ldb=ldb,
            ldc=ldc,
            stride_a=stride_a,
            stride_b=stride_b,
            stride_c=stride_c,
        )
        for shape in shapes
    ]
    workloads = list(dict.fromkeys(workloads))
    budget = SearchOptions.checked(trials, time, trials_per_iter, threads, seed)
    strategy, device = strategy_name(strategy), resolve_target(target)

    from metasched.tuning.preflight import check_workload
    from metasched.tuning.tuner import Tuner

    for workload in workloads:
        check_workload(workload, device)
    results = []
    with Tuner(device, db, timeout=timeout) as tuner:
        for index, workload in enumerate(workloads):
            # The shapes that are left share the time that is left.
            share = max(0.001, start + budget.seconds - clock.monotonic()) / (len(workloads) - index)
            with show_progress(f"{workload} on {device}", trials if time else budget.trials) as progress:
                result = tuner.tune(
                    workload,
                    strategy,
                    budget.trials,
                    seed,
                    time=share if time else None,
                    trials_per_iter=trials_per_iter,
                    threads=threads,
                    spaces=spaces or None,
                    progress=progress,
                )
            results.append(result)
            (note if json else print)(_summary(result))
    if json:
        print_json(result.to_json() for result in results)


def _summary(result: "TuneResult") -> str:
    best, baseline = result.best, result.baseline
    versus = f", {ratio(result.speedup)} {baseline.name} ({duration(baseline.seconds)})" if baseline else ""
    ending = {"trials": "", "time": "; the time is up", "exhausted": "; the design space is exhausted"}
    stop = ending[result.stopped_by]
    return (
        f"{result.workload}: {duration(best.seconds)}, {number(best.tflops)} TFLOPS{versus}\n"
        f"  record {best.id}, {best.space}: {decisions_text(best.decisions)}\n"
        f"  {result.trials} trials, {result.new_trials} new, in {result.elapsed:.1f} s{stop}"
    )
