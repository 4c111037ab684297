"""`metasched tune`."""

import threading
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

import typer

from metasched.cli import options as opt
from metasched.cli.outcome import print_outcome
from metasched.cli.output import print_json
from metasched.cli.progress import show_progress
from metasched.cli.workloads import rows_from, with_passes
from metasched.errors import InputError, TuningError
from metasched.hardware import local_gpus, resolve_target
from metasched.shape_files import count_workloads
from metasched.tuning.options import LEAST_SECONDS, SearchOptions


def tune(
    context: typer.Context,
    shapes: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MxNxK]", help="C[M,N] = A[M,K] @ B[K,N]. M may be a range: 1..4096."),
    ] = None,
    file: Annotated[Path | None, typer.Option("--from", help=opt.FORMATS)] = None,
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
    accumulate: opt.Accumulate = False,
    invariant: opt.Invariant = False,
    gate: opt.Gate = None,
    norm: opt.Norm = None,
    constant: opt.Constant = False,
    groups: opt.Groups = None,
    experts: opt.Experts = None,
    activation: opt.Activation = None,
    interleaved: opt.Interleaved = False,
    bias: opt.Bias = False,
    routing: opt.Routing = None,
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
    timing: opt.Timing = None,
    baseline: opt.Baseline = None,
    retime: opt.Retime = False,
    all_gpus: opt.AllGpus = False,
    ray: opt.Ray = None,
    server: opt.Server = None,
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """Search for the fastest kernel for each shape. The same command resumes an interrupted run."""
    started = monotonic()
    if not (server or ray or target == "cpu"):  # the driver starts while SQLAlchemy is imported
        threading.Thread(target=local_gpus).start()
    rows = rows_from(shapes or (), file, context.params)
    counts = count_workloads(with_passes(rows, seq_len, seq_dims, backward))
    settings: dict[str, Any] = {
        "strategy": strategy,
        "trials": trials,
        "seed": seed,
        "time": time,
        "trials_per_iter": trials_per_iter,
        "threads": threads,
        "spaces": spaces or None,
        "timing": timing,
        "baseline": baseline,
        "race_again": retime or None,
    }
    budget = SearchOptions.checked(**settings)
    if server:
        if given := [name for name, value in (("db", db), ("ray", ray), ("all-gpus", all_gpus)) if value]:
            raise InputError(f"--{given[0]} does not go with --server; give it to `metasched serve`")
        from metasched.cli.remote import tune_on_server

        tune_on_server(server, counts, target, settings | {"timeout": timeout}, json, many=file is not None)
        return

    from metasched.measure.preflight import check_largest
    from metasched.tuning.tuner import Tuner

    # Before the database is created. A cluster's devices are known only once it is joined.
    if ray is None:
        check_largest(counts, resolve_target(target))
    with Tuner(target, db, timeout=timeout, ray=ray, all_gpus=all_gpus) as tuner:
        title = f"{f'{len(counts)} workloads' if len(counts) > 1 else next(iter(counts))} on {tuner.target}"
        with show_progress(
            title, trials if time else budget.trials, name_workloads=len(counts) > 1
        ) as progress:
            if time:  # it counts from the start of the command
                settings["time"] = max(budget.seconds - (monotonic() - started), LEAST_SECONDS)
            outcome = tuner.tune_many(counts, progress=progress, **settings)
    print_outcome(outcome, as_table=file is not None, beside_json=json)
    if json:
        print_json(outcome.to_json())
    if outcome.failures:
        raise TuningError("\n".join(outcome.failures.values()))
