"""What the `metasched db` commands share: their filters, and how they open a database."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from metasched.errors import NotADatabaseError
from metasched.workload import parse_shape

if TYPE_CHECKING:
    from metasched.database import Database

Shape = Annotated[str | None, typer.Argument(metavar="[MxNxK]", help="Only this shape.")]
Only = Annotated[str | None, typer.Option(help="Only workloads with this.")]
OnlyBatch = Annotated[int | None, typer.Option(help="Only workloads with this.")]
OnlyTarget = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:N, auto, sm_90a, or part of a model's name.")
]
OnlyStatus = Annotated[str | None, typer.Option(help="ok, unverified, failed, or one kind of failure.")]
OnlySpace = Annotated[str | None, typer.Option(help="Only this design space.")]


def open_existing(location: str | None) -> "Database":
    """A query creates no file."""
    from metasched.database import Database

    if Database.exists(location):
        return Database(location)
    if location:
        name = Database.display_name(location)
        raise NotADatabaseError(f"there is no database at {name}; `metasched tune` creates one")
    return Database(":memory:")


def shape_filters(shape: str | None, **others: Any) -> dict[str, Any]:
    return (dict(zip("mnk", parse_shape(shape), strict=True)) if shape else {}) | others
