"""The workloads that a command's arguments describe."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from metasched.errors import InputError
from metasched.shape_files import ShapeRow, read_shapes
from metasched.workload import Matmul
from metasched.workload.derived import backward, buckets, truncated
from metasched.workload.shape_text import parse_sizes


def workload_from(shape: str, **options: Any) -> Matmul:
    return Matmul(**parse_sizes(shape), **_given(options))


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def rows_from(
    shapes: Sequence[str], file: Path | None, tokens: str | None, skip_bad_rows: bool, **options: Any
) -> list[ShapeRow]:
    """`options` are arguments of `Matmul`; those that the user did not give are None."""
    if not shapes and file is None:
        raise InputError("give a shape such as 512x512x512, or --from FILE")
    if tokens and file is None:
        raise InputError("--tokens is for a model's config.json; name one with --from")
    if tokens and not re.fullmatch(r" *[1-9][0-9]{0,9}( *, *[1-9][0-9]{0,9})* *", tokens):
        raise InputError(f"--tokens takes positive whole numbers such as 1,16,2048, not {tokens!r}")
    rows = [ShapeRow(workload_from(shape, **options)) for shape in shapes]
    counts = list(dict.fromkeys(map(int, tokens.split(",")))) if tokens else []
    rows += read_shapes(file, tokens=counts, skip_bad_rows=skip_bad_rows, **_given(options)) if file else []
    return [replace(row, workload=bucket) for row in rows for bucket in buckets(row.workload)]


def with_passes(
    rows: Sequence[ShapeRow], seq_len: int | None, seq_dims: str | None, gradients: bool
) -> list[ShapeRow]:
    """Each row truncated to the sequence length, and followed by its gradients' products."""
    if seq_dims and seq_len is None:
        raise InputError("--seq-dims says what --seq-len truncates; give that too")
    found = []
    for row in rows:
        forward = row.workload if seq_len is None else truncated(row.workload, seq_len, seq_dims or "m")
        found += [
            replace(row, workload=each) for each in (forward, *(backward(forward) if gradients else ()))
        ]
    return found
