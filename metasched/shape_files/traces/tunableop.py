"""PyTorch's TunableOp files, tuned or untuned."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import dropwhile, islice
from typing import Any

from metasched.errors import InputError
from metasched.shape_files.rows import RawRows
from metasched.shape_files.text import DELIMITERS, records
from metasched.workload import dtype_of

_OPERATION = re.compile(r"(Gemm|GemmAndBias|GemmStridedBatched|ScaledGemm)TunableOp_(\w+)_[NT]{2}")
# In BLAS's column-major terms, which name B before A and N before M.
_SIGNATURE = re.compile(
    r"(?P<tb>[nt])(?P<ta>[nt])_(?P<n>\d+)_(?P<m>\d+)_(?P<k>\d+)(?:_B_(?P<batch>\d+))?"
    r"(?:_ld_(?P<ldb>\d+)_(?P<lda>\d+)_(?P<ldc>\d+))?(?:_rw_(?P<rowwise>\d+))?(?:_bias_(?P<bias>\w+))?"
)


def _entries(text: str) -> Iterator[tuple[int, list[str]]]:
    # No field holds a delimiter, so it does not matter which one a spreadsheet put between them.
    for row in records(re.sub(f"[{DELIMITERS}]", ",", text), ","):
        yield row.line, [cell for cell in row.cells if cell] or [""]


def looks_like_tunableop(text: str) -> bool:
    return any("TunableOp_" in first or first == "Validator" for _, (first, *_) in islice(_entries(text), 50))


def tunableop_rows(text: str) -> RawRows:
    # Above the first entry there may be a title.
    entries = dropwhile(
        lambda each: not re.search(r"TunableOp_|[nt]{2}_\d", " ".join(each[1])), _entries(text)
    )
    for number, fields in entries:
        if fields[0] != "Validator":
            yield f"line {number}", partial(_named_values, *[*fields, ""][:2])


def _named_values(operation: str, signature: str) -> dict[str, Any]:
    kind, sizes = _OPERATION.fullmatch(operation), _SIGNATURE.fullmatch(signature)
    if kind is None or sizes is None:
        raise InputError(f"cannot read the TunableOp entry {operation[:80]},{signature[:80]}")
    values: dict[str, Any] = {name: sizes[name] for name in ("m", "n", "k", "batch", "lda", "ldb", "ldc")}
    values |= {"layout": sizes["ta"] + sizes["tb"], "batch": sizes["batch"] or 1, "dtype": kind[2]}
    if kind[2] == "tf32":
        values |= {"dtype": "float32", "precision": "tf32"}
    if kind[1] == "ScaledGemm":
        types = re.findall(r"Float8_[a-z0-9]+|[A-Za-z0-9]+", kind[2])
        if len(types) != 3 or types[0] != types[1] or sizes["rowwise"] not in (None, "0"):
            raise InputError("only equal input types with per-tensor scales are supported")
        values |= {"dtype": types[0], "out_dtype": types[2]}
    bias_type = None if sizes["bias"] == "None" else sizes["bias"]
    if bias_type and dtype_of(bias_type) != dtype_of(values.get("out_dtype", values["dtype"])):
        raise InputError("a bias must have the output's dtype")
    return values | {"bias": kind[1] == "GemmAndBias" or bool(bias_type)}
