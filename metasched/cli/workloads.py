"""The workloads that a command's arguments describe."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metasched.errors import InputError
from metasched.shape_files import ShapeRow, read_shapes
from metasched.workload import Matmul, parse_shape


def rows_from(
    shapes: Sequence[str], file: Path | None, tokens: str | None, skip_bad_rows: bool, **options: Any
) -> list[ShapeRow]:
    """`options` are arguments of `Matmul`; those that the user did not give are None."""
    given = {name: value for name, value in options.items() if value is not None}
    if not shapes and file is None:
        raise InputError("give a shape such as 512x512x512, or --from FILE")
    if tokens and file is None:
        raise InputError("--tokens is for a model's config.json; name one with --from")
    if tokens and not re.fullmatch(r" *[1-9][0-9]{0,9}( *, *[1-9][0-9]{0,9})* *", tokens):
        raise InputError(f"--tokens takes positive whole numbers such as 1,16,2048, not {tokens!r}")
    rows = [ShapeRow(Matmul(*parse_shape(shape), **given)) for shape in shapes]
    counts = list(dict.fromkeys(map(int, tokens.split(",")))) if tokens else []
    return rows + (read_shapes(file, tokens=counts, skip_bad_rows=skip_bad_rows, **given) if file else [])
