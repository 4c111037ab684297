"""`metasched report`."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from metasched.cli import options as opt
from metasched.cli.db_options import OnlyTarget, open_existing
from metasched.cli.output import note
from metasched.errors import InputError
from metasched.integers import whole_number


def report(
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("report.html"),
    target: OnlyTarget = None,
    sources: Annotated[
        int, typer.Option(help="Include the source of this many winners, the latest first.")
    ] = 50,
    db: opt.Db = None,
) -> None:
    """Write one self-contained HTML page about everything that is tuned."""
    from metasched.report import whole_page
    from metasched.report.files import check_destination, write_page

    whole_number("--sources", sources, least=0)
    check_destination(output)
    with open_existing(db) as database:
        if target is not None and not database.workloads(target):
            raise InputError(
                f"nothing is tuned on a target that matches {target!r}; see `metasched db stats`"
            )
        gc.disable()  # the page's data has no cycles, and the collector would walk it again and again
        try:
            write_page(output, whole_page(database, target, sources))
        finally:
            gc.enable()
    note(f"wrote {output}")
