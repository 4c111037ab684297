"""From named values to a workload: the one place where every format's rows are read."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.workload import Matmul
from metasched.workload.shape_text import parse_sizes

_NUMBERS = ("m", "n", "k", "min_m", "batch", "lda", "ldb", "ldc", "stride_a", "stride_b", "stride_c", "count")
_FLAGS = ("accumulate", "bias", "trans_a", "trans_b", "scaleab", "bpreshuffle")
COLUMNS = (*_NUMBERS, *_FLAGS, "shape", "dtype", "out_dtype", "layout", "epilogue", "precision", "group")
COLUMNS += ("weights", "scaling")
_ALIASES = {
    **dict.fromkeys(("b", "batch_size", "batch_count"), "batch"),
    **dict.fromkeys(("q_dtype_w", "in_dtype", "data_type"), "dtype"),
    **dict.fromkeys(("outdtype", "output_dtype"), "out_dtype"),
    **dict.fromkeys(("calls", "call_count"), "count"),
    "transa": "trans_a",
    "transb": "trans_b",
}
_TRUTH = {**dict.fromkeys(("1", "true", "yes", "t"), True), **dict.fromkeys(("0", "false", "no", "n"), False)}

# Where a row stands, and a function that gives its values by name or raises an InputError.
RawRows = Iterator[tuple[str, Callable[[], Mapping[str, Any]]]]


@dataclass(frozen=True)
class ShapeRow:
    workload: Matmul
    group: str = ""
    count: int = 1


def column_name(title: str) -> str:
    name = re.sub(r"[\s-]+", "_", title.strip().lower())
    return _ALIASES.get(name, name)


def make_row(cells: Mapping[str, Any], defaults: Mapping[str, Any]) -> ShapeRow:
    if ranged := re.fullmatch(r"\s*([0-9]+)\s*\.\.\s*([0-9]+)\s*", str(cells.get("m"))):
        cells = {**cells, "min_m": ranged[1], "m": ranged[2]}
    values = {
        name: _typed(name, cell) for name, cell in cells.items() if name in COLUMNS and cell not in (None, "")
    }
    if "shape" in values:
        values = parse_sizes(str(values.pop("shape"))[:100]) | values
    if missing := [name for name in "mnk" if name not in values]:
        raise InputError(f"{missing[0]} is missing")
    group, count = str(values.pop("group", "")), whole_number("count", values.pop("count", 1))
    if group.lower().rstrip(":") in ("total", "sum", "grand total"):
        raise InputError("this looks like a row of totals; remove it, or rename its group")
    flags = {name: values.pop(name) for name in _FLAGS[1:] if name in values}
    if "trans_a" in flags or "trans_b" in flags:
        values.setdefault("layout", "".join("nt"[flags.get(name, False)] for name in ("trans_a", "trans_b")))
    if flags.get("bpreshuffle"):
        raise InputError("pre-shuffled weights are not supported")
    workload = Matmul(**{**defaults, **values})
    if flags.get("scaleab") and not workload.in_type.scaled:
        raise InputError(f"per-tensor scales are for fp8, not {workload.dtype}")
    if flags.get("bias") and "bias" not in workload.epilogue:
        workload = replace(workload, epilogue=("bias", *workload.epilogue))
    return ShapeRow(workload, group, count)


def _typed(name: str, cell: Any) -> Any:
    if name in _NUMBERS:
        return typed_number(name, cell)
    if name in _FLAGS and str(cell).strip().lower() not in _TRUTH:
        raise InputError(f"{name} must be true or false, not {cell!r}")
    return _TRUTH[str(cell).strip().lower()] if name in _FLAGS else cell


def typed_number(name: str, value: Any) -> int:
    cell = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    # 4.096E+03 has every digit, but 1.43E+04 may be what a spreadsheet made of 14336.
    if (match := re.fullmatch(r"([0-9])\.?([0-9]{0,20})[eE]\+?([0-9]{1,2})", cell)) and len(match[2]) >= int(
        match[3]
    ):
        digits, point = match[1] + match[2], int(match[3]) + 1
        if not digits[point:].strip("0"):
            return int(digits[:point])
    # Spreadsheets write 4096.0 and 4,096. Neither 4.096 nor 4.000 is guessed at.
    if not re.fullmatch(r"[+-]?([0-9]{1,20}|[0-9]{1,3}([,_' \xa0\u202f][0-9]{3}){1,6})([.,]0{1,2})?", cell):
        raise InputError(f"{name} must be a whole number such as 4096, not {cell[:40]!r}")
    return int(re.sub(r"[^0-9-]", "", re.sub(r"[.,]0{1,2}$", "", cell)))
