"""Lists of workloads, in the files that users have. The content decides the format, not the file's name."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from metasched.errors import InputError
from metasched.shape_files.json_lists import json_rows, json_values, looks_like_json
from metasched.shape_files.model_configs import config_rows, looks_like_config
from metasched.shape_files.rows import RawRows, ShapeRow, make_row
from metasched.shape_files.tables import table_rows
from metasched.shape_files.text import at_most_max_rows, read_text
from metasched.shape_files.tunableop import looks_like_tunableop, tunableop_rows
from metasched.workload import Matmul

__all__ = ["ShapeRow", "count_workloads", "read_shapes"]

_MAX_PROBLEMS = 20


def read_shapes(
    path: str | os.PathLike[str], *, tokens: Sequence[int] = (), skip_bad_rows: bool = False, **defaults: Any
) -> list[ShapeRow]:
    """`defaults` are arguments of `Matmul`, and fill in what the file does not say.

    A bad row is an error, or with `skip_bad_rows` a logged warning; either names its line and reason.
    """
    text, rows, problems = read_text(Path(path)), [], []
    try:
        for place, values in _raw_rows(text, tokens, defaults):
            try:
                rows.append(make_row(values(), defaults))
            except InputError as error:
                problems.append(f"{path}, {place}: {error}")
            if len(problems) >= _MAX_PROBLEMS and not skip_bad_rows:
                problems.append("reading stopped there")
                break
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if problems and not skip_bad_rows:
        raise InputError("\n".join([*problems, *["--skip-bad-rows goes on without such rows"] * bool(rows)]))
    for problem in problems:
        logging.getLogger("metasched").warning("skipped %s", problem)
    if not rows:
        raise InputError(f"{path} holds no workloads; it needs the columns m, n and k, or one MxNxK a line")
    return rows


def _raw_rows(text: str, tokens: Sequence[int], defaults: Mapping[str, Any]) -> RawRows:
    values = at_most_max_rows(json_values(text)) if looks_like_json(text) else None
    if values and len(values) == 1 and looks_like_config(values[0][1]):
        return config_rows(values[0][1], tokens, defaults)
    if tokens and not any(isinstance(value, InputError) for _, value in values or ()):
        raise InputError("--tokens is for a model's config.json, and this is not one")
    if values is not None:
        return iter(at_most_max_rows(json_rows(values)))
    return iter(at_most_max_rows(tunableop_rows(text) if looks_like_tunableop(text) else table_rows(text)))


def count_workloads(rows: Iterable[ShapeRow]) -> dict[Matmul, int]:
    """Merges duplicates, in the order of their first appearance."""
    counts: Counter[Matmul] = Counter()
    for row in rows:
        counts[row.workload] += row.count
    return dict(counts)
