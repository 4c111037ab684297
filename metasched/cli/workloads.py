"""The workloads that a command's arguments describe."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from metasched.cli.output import note
from metasched.errors import InputError
from metasched.shape_files import Reading, ShapeRow, read_rows
from metasched.workload import Experts, GroupedMatmul, Matmul, Workload
from metasched.workload.derived import backward, buckets, truncated
from metasched.workload.kinds import kind_with, workload_with
from metasched.workload.shape_text import parse_sizes

_READING = ("tp", "layers", "hidden_size", "top_k")
_FIELDS = {each.name for kind in (Matmul, GroupedMatmul, Experts) for each in fields(kind)}


def workload_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's arguments that describe a workload, if they were given."""
    return {
        name: value
        for name, value in arguments.items()
        if name in _FIELDS and value is not None and value is not False
    }


def workload_from(shape: str, options: Mapping[str, Any]) -> Workload:
    """With `experts`, the shape is tokens x hidden x inner."""
    sizes = parse_sizes(shape)
    if "experts" in options:
        names = {"m": "tokens", "n": "hidden", "k": "inner", "min_m": "min_tokens"}
        sizes = {names[name]: size for name, size in sizes.items()}
    return workload_with(kind_with({**sizes, **options}), {**sizes, **options})


def rows_from(
    shapes: Sequence[str], file: Path | None, arguments: Mapping[str, Any], **how: Any
) -> list[ShapeRow]:
    """`arguments` are all of the command's, and `how` are further fields of `Reading`."""
    if not shapes and file is None:
        raise InputError("give a shape such as 512x512x512, or --from FILE")
    options, tokens = workload_options({**arguments, "tokens": None}), arguments["tokens"]
    top_k = {"top_k": options.pop("top_k")} if "top_k" in options else {}
    how |= {name: arguments[name] for name in _READING}
    reading = Reading(str(file), options, _parse_tokens(tokens) if tokens else (), **how)
    # Without --experts, --top-k is for the file.
    rows = [
        ShapeRow(workload_from(shape, options | top_k if "experts" in options else options))
        for shape in shapes
    ]
    if file is None:
        reading.refuse_options_for_models("name one with --from")
    else:
        rows += read_rows(reading, arguments["skip_bad_rows"])
    for text in reading.notes:
        note(f"note: {text}")
    return [each for row in rows for each in _in_buckets(row)]


def _in_buckets(row: ShapeRow) -> list[ShapeRow]:
    return (
        [replace(row, workload=each) for each in buckets(row.workload)]
        if row.workload.run_time_extents
        else [row]
    )


def _parse_tokens(text: str) -> list[int | range]:
    found: list[int | range] = []
    for part in text.split(","):
        match = re.fullmatch(r" *([1-9][0-9]{0,9}) *(?:\.\. *([1-9][0-9]{0,9}) *)?", part)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise InputError(
                f"--tokens takes positive whole numbers and ranges, as in 1,16,2048 or 1..4096; not {text!r}"
            )
        found.append(range(int(match[1]), int(match[2]) + 1) if match[2] else int(match[1]))
    return list(dict.fromkeys(found))


def with_passes(
    rows: Sequence[ShapeRow], seq_len: int | None, seq_dims: str | None, gradients: bool
) -> list[ShapeRow]:
    """Each row truncated to the sequence length, and followed by its gradients' products."""
    if seq_dims and seq_len is None:
        raise InputError("--seq-dims says what --seq-len truncates; give that too")
    if seq_len is None and not gradients:
        return list(rows)
    found = []
    for row in rows:
        forward = row.workload if seq_len is None else truncated(row.workload, seq_len, seq_dims or "m")
        found += [
            replace(row, workload=each) for each in (forward, *(backward(forward) if gradients else ()))
        ]
    return found
