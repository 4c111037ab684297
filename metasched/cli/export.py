"""`metasched export`."""

from pathlib import Path
from typing import Annotated

import typer

from metasched.cli import options as opt
from metasched.cli.db_options import Only, OnlyBatch, OnlyTarget, Shape, shape_filters
from metasched.cli.output import duration, note, print_json, print_table


def export(
    shape: Shape = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")] = Path("kernels"),
    dtype: Only = None,
    out_dtype: Only = None,
    layout: Only = None,
    batch: OnlyBatch = None,
    target: OnlyTarget = None,
    db: opt.Db = None,
    json: opt.Json = False,
) -> None:
    """Write the best kernels as a shared library with a C interface, a manifest and their source."""
    from metasched.exporting import export as write

    filters = shape_filters(shape, dtype=dtype, out_dtype=out_dtype, layout=layout, batch=batch)
    manifest = write(output, None, target, db, spaces=(), **filters)
    if json:
        print_json(manifest["kernels"])
    else:
        rows = ([each["symbol"], duration(each["seconds"])] for each in manifest["kernels"])
        print_table(["function", "time"], rows, ["time"])
    note(f"wrote {output / manifest['library']}, with {manifest['header']}, manifest.json and source/")
