"""`metasched shapes`."""

from pathlib import Path
from typing import Annotated

import typer

from metasched.cli import options as opt
from metasched.cli.output import print_json, print_table
from metasched.cli.workloads import rows_from
from metasched.shape_files import count_workloads


def shapes(
    file: Annotated[Path, typer.Argument(help=opt.FORMATS)],
    tokens: opt.Tokens = None,
    skip_bad_rows: opt.SkipBadRows = False,
    dtype: opt.DType = None,
    out_dtype: opt.OutDType = None,
    layout: opt.Layout = None,
    batch: opt.Batch = None,
    epilogue: opt.Epilogue = None,
    precision: opt.Precision = None,
    weights: opt.Weights = None,
    scaling: opt.Scaling = None,
    json: opt.Json = False,
) -> None:
    """Show the workloads that a file holds, with duplicates merged. Options fill in what it does not say."""
    rows = rows_from(
        (),
        file,
        tokens,
        skip_bad_rows,
        dtype=dtype,
        out_dtype=out_dtype,
        layout=layout,
        batch=batch,
        epilogue=epilogue,
        precision=precision,
        weights=weights,
        scaling=scaling,
    )
    counts = count_workloads(rows)
    if json:
        print_json({"workload": workload.describe(), "count": count} for workload, count in counts.items())
    else:
        print_table(
            ["count", "workload"], ([count, workload] for workload, count in counts.items()), ["count"]
        )
