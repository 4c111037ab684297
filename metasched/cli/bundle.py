"""`metasched bundle`."""

from pathlib import Path
from typing import Annotated

import typer

from metasched.cli import options as opt
from metasched.cli.db_options import Only, OnlyBatch, Shape, shape_filters
from metasched.cli.output import duration, note, print_json, print_table


def bundle(
    shape: Shape = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("kernels.zip"),
    dtype: Only = None,
    out_dtype: Only = None,
    layout: Only = None,
    batch: OnlyBatch = None,
    target: Annotated[
        list[str] | None,
        typer.Option(help="cpu, cuda, cuda:N, auto, sm_90a, or part of a model's name. May be repeated."),
    ] = None,
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """Write the best kernels, built, to one file that `db=` takes on machines without the tuner."""
    from metasched.sources.bundling import bundle as write

    filters = shape_filters(shape, dtype=dtype, out_dtype=out_dtype, layout=layout, batch=batch)
    records = write(output, None, target or None, db, spaces=(), **filters)
    if json:
        print_json([record.to_json() for record in records])
    else:
        rows = ([str(each.workload), str(each.target), duration(each.seconds)] for each in records)
        print_table(["workload", "target", "time"], rows, ["time"])
    note(f"wrote {output}, with {len(records)} workload{'s' * (len(records) > 1)}")
