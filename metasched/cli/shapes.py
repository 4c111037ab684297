"""`metasched shapes`."""

from pathlib import Path
from typing import Annotated

import typer

from metasched.cli import options as opt
from metasched.cli.output import note, print_json, print_table
from metasched.cli.workloads import rows_from
from metasched.shape_files import count_workloads
from metasched.workload import Workload


def shapes(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help=opt.FORMATS)],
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
    json: opt.Json = False,
) -> None:
    """Show the workloads of a file or a model, with duplicates merged. Options fill in what it omits."""
    rows = rows_from((), file, context.params)
    counts = count_workloads(rows)
    assumed: dict[Workload, dict[str, None]] = {workload: {} for workload in counts}
    for row in rows:
        assumed[row.workload] |= dict.fromkeys(row.defaults)
    if json:
        print_json(
            {"workload": workload.describe(), "count": count, "defaults": list(assumed[workload])}
            for workload, count in counts.items()
        )
    else:
        print_table(
            ["count", "workload"], ([count, workload] for workload, count in counts.items()), ["count"]
        )
    for name, value in (("dtype", "f32"), ("layout", "nn")):
        if many := sum(name in names for names in assumed.values()):
            which = f" for {many} of {len(counts)} workloads" * (many < len(counts))
            note(f"note: the file gives no {name}{which}; {value} is the default (--{name})")
