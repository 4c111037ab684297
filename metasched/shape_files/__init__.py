"""Lists of workloads, in the files that users have. The content decides the format, not the file's name."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from metasched.errors import InputError
from metasched.shape_files.json_lists import json_rows, json_values, looks_like_json
from metasched.shape_files.models import config_rows, looks_like_config
from metasched.shape_files.models.locating import CONFIG, download_config, is_hub_name
from metasched.shape_files.rows import IgnoredColumns, RawRows, Reading, ShapeRow, make_row
from metasched.shape_files.tables import table_rows
from metasched.shape_files.text import at_most_max_rows, read_text
from metasched.shape_files.traces import cublaslt, torch_profiler, tunableop, vllm
from metasched.workload import Workload

__all__ = ["Reading", "ShapeRow", "count_workloads", "read_rows", "read_shapes"]

_MAX_PROBLEMS = 20
log = logging.getLogger("metasched")


def read_shapes(
    path: str | os.PathLike[str],
    *,
    tokens: Sequence[int | range] = (),
    skip_bad_rows: bool = False,
    tp: int = 1,
    layers: str = "fused",
    hidden_size: int | None = None,
    top_k: int | None = None,
    **defaults: Any,
) -> list[ShapeRow]:
    """`path` is a file, a model's folder, or its name on the Hugging Face hub.

    `defaults` are arguments of the workloads' class, and fill in what the file does not say. A bad row is an
    error, or with `skip_bad_rows` a logged warning; either names its line and reason. What was assumed or
    left out is logged too.

    `tokens`, `tp` and `layers` (`fused` or `separate`) are for models. `hidden_size` and `top_k` are for
    vLLM's configurations of experts.
    """
    reading = Reading(os.fspath(path), defaults, tokens, tp, layers, hidden_size, top_k)
    rows = read_rows(reading, skip_bad_rows)
    for note in reading.notes:
        log.warning("%s: %s", path, note)
    return rows


def read_rows(reading: Reading, skip_bad_rows: bool = False) -> list[ShapeRow]:
    """As `read_shapes`, but the notes stay in `reading`."""
    source, path = reading.source, _file_of(reading)
    text = read_text(path, long_if_it_has=(torch_profiler.MARK, cublaslt.MARK))
    rows, problems, ignored = [], list[str](), IgnoredColumns()
    try:
        for place, values in at_most_max_rows(_raw_rows(text, path, reading)):
            try:
                rows.append(make_row(ignored.look_at(values()), reading.defaults))
            except InputError as error:
                if (problem := f"{source}, {place}: {error}") not in problems[-2:]:
                    problems.append(problem)
            if len(problems) >= _MAX_PROBLEMS and not skip_bad_rows:
                problems.append("reading stopped there")
                break
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    for warning in ignored.warnings():
        log.warning("%s: %s", source, warning)
    if problems and not skip_bad_rows:
        raise InputError("\n".join([*problems, *["--skip-bad-rows goes on without such rows"] * bool(rows)]))
    for problem in problems:
        log.warning("skipped %s", problem)
    if not rows:
        raise InputError(f"{source} holds no workloads; it needs the columns m, n and k, or one MxNxK a line")
    return rows


def _file_of(reading: Reading) -> Path:
    path = Path(reading.source)
    if os.path.isdir(path):
        return path / CONFIG
    if not is_hub_name(path):
        return path
    if not (reading.tokens or reading.usual_tokens):
        raise InputError(f"cannot read {path}: No such file or directory; a model on the hub needs --tokens")
    return download_config(str(path))


def _raw_rows(text: str, path: Path, reading: Reading) -> RawRows:
    values = at_most_max_rows(json_values(text)) if looks_like_json(text) else None
    only = values[0][1] if values and len(values) == 1 else None
    if looks_like_config(only):
        return config_rows(only or {}, path, reading)
    if not any(isinstance(value, InputError) for _, value in values or ()):
        reading.refuse_options_for_models()
    if isinstance(only, dict) and "traceEvents" in only:
        return torch_profiler.profiler_rows(only, reading)
    if vllm.looks_like_vllm(only):
        return vllm.vllm_rows(only or {}, path.name, reading)
    if values is not None:
        return json_rows(values)
    if cublaslt.MARK in text:
        return cublaslt.cublaslt_rows(text)
    return tunableop.tunableop_rows(text) if tunableop.looks_like_tunableop(text) else table_rows(text)


def count_workloads(rows: Iterable[ShapeRow]) -> dict[Workload, int]:
    """Merges duplicates, in the order of their first appearance."""
    counts: Counter[Workload] = Counter()
    for row in rows:
        counts[row.workload] += row.count
    return dict(counts)
