"""From named values to a workload: the one place where every format's rows are read."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.workload import Experts, GroupedMatmul, Matmul
from metasched.workload.dtypes import known_dtype
from metasched.workload.kinds import field_names, kind_with, workload_with
from metasched.workload.shape_text import parse_sizes

_NUMBERS = ("m", "n", "k", "min_m", "batch", "lda", "ldb", "ldc", "stride_a", "stride_b", "stride_c", "count")
_FOREIGN_FLAGS = ("bias", "trans_a", "trans_b", "scaleab", "bpreshuffle")  # no fields of a `Matmul`
_FLAGS = ("accumulate", "invariant", "constant", *_FOREIGN_FLAGS)
COLUMNS = (
    *_NUMBERS,
    *_FLAGS,
    "shape",
    "dtype",
    "out_dtype",
    "layout",
    "epilogue",
    "precision",
    "group",
    "weights",
    "scaling",
    "gate",
    "norm",
)
# Only in the rows of those kinds: beside m, n and k, a column such as `tokens` is a remark.
_ROUTED_NUMBERS = ("groups", "tokens", "min_tokens", "hidden", "inner", "experts", "top_k")
_OWN_COLUMNS: dict[Any, tuple[str, ...]] = {
    kind: (*COLUMNS, *(each.name for each in fields(kind))) for kind in (Matmul, GroupedMatmul, Experts)
}
_ALIASES = {
    **dict.fromkeys(("b", "batch_size", "batch_count"), "batch"),
    **dict.fromkeys(("q_dtype_w", "in_dtype", "data_type"), "dtype"),
    **dict.fromkeys(("outdtype", "output_dtype"), "out_dtype"),
    **dict.fromkeys(("calls", "call_count"), "count"),
    "transa": "trans_a",
    "transb": "trans_b",
}
_RANGE = re.compile(r"\s*([0-9]+)\s*\.\.\s*([0-9]+)\s*")
_TRUTH = {**dict.fromkeys(("1", "true", "yes", "t"), True), **dict.fromkeys(("0", "false", "no", "n"), False)}

# Words in a column's title, and values in its cells, which suggest that it changes the product.
_TELLING_TITLE = re.compile(
    r"type|trans(?!f)|layout|major|activ|epilog|bias|alpha|beta|scal|quant|precision|stride|batch|expert|spars"
    r"|relu|gelu|silu|fp\d|(?:^|_)(?:act|order|format|fmt|ld[a-e]|op_?[ab]|t[ab]|groups|top_?k|bits)(?:_|$)"
)
_TELLING_VALUES = {"relu", "gelu", "silu", "swiglu", "nn", "nt", "tn", "tt", "tf32", "int4"}
_ROWS_LOOKED_AT = 100
OF_A_MODEL = "Of a model"  # a key that no column has, since their names are in lower case
UNKNOWN_FORMAT = (
    "its format is unknown. Known are tables and JSON lists of shapes, models' configs, PyTorch's profiler "
    "traces and TunableOp files, cuBLASLt logs, hipblaslt-bench and CUTLASS tables, and vLLM's configurations"
)

# Where a row stands, and a function that gives its values by name or raises an InputError.
RawRows = Iterator[tuple[str, Callable[[], Mapping[str, Any]]]]


@dataclass(frozen=True)
class ShapeRow:
    workload: Any  # a Matmul, a GroupedMatmul or an Experts
    group: str = ""
    count: int = 1
    defaults: tuple[str, ...] = field(default=(), compare=False)  # what neither file nor options gave
    of_a_model: bool = field(default=False, compare=False)


@dataclass
class Reading:
    """What to read, the options of `read_shapes`, and notes on what was assumed or left out."""

    source: str
    defaults: Mapping[str, Any]
    tokens: Sequence[int | range] = ()
    tp: int = 1
    layers: str = "fused"
    hidden_size: int | None = None
    top_k: int | None = None
    usual_tokens: Sequence[int] = ()  # for a model, if `tokens` is empty
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in ("tp", "hidden_size", "top_k"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        if self.layers not in ("fused", "separate"):
            raise InputError(f"layers must be fused or separate, not {self.layers!r}")
        for each in self.tokens:
            if not isinstance(each, range):
                whole_number("tokens", each)
            elif not each or each.step != 1 or each.start < 1:
                raise InputError(
                    f"a range of tokens runs upwards from 1 or more in steps of 1, not as {each}"
                )

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def refuse_options_for_models(self, remedy: str = "this is not one") -> None:
        for name, given in (("tokens", self.tokens), ("tp", self.tp > 1), ("layers", self.layers != "fused")):
            if given:
                raise InputError(f"--{name} is for a model's config.json; {remedy}")


class IgnoredColumns:
    """Watches the rows for what would make them another product than the one that is read."""

    def __init__(self) -> None:
        self._telling: dict[str, bool] = {}
        self._rows, self._blas_letters = 0, False

    def look_at(self, cells: Mapping[str, Any]) -> Mapping[str, Any]:
        self._rows += 1
        read = columns_of(cells)
        for name in cells:
            if name in read or cells[name] in (None, ""):
                continue
            if name not in self._telling or (self._rows <= _ROWS_LOOKED_AT and not self._telling[name]):
                value = str(cells[name]).lower().partition(":")[0]
                self._telling[name] = bool(
                    _TELLING_TITLE.search(name) or value in _TELLING_VALUES or known_dtype(value)
                )
        self._blas_letters |= cells.get("trans_a") in ("N", "T", "n", "t")
        return cells

    def warnings(self) -> Iterator[str]:
        if names := [name or "one without a title" for name, telling in self._telling.items() if telling]:
            yield f"these columns are ignored, but look as if they change the product: {', '.join(names)}"
        if self._blas_letters:
            yield "it is read as row-major; if its N and T are a column-major BLAS's, swap m with n, A with B"


def column_name(title: str) -> str:
    name = re.sub(r"[\s-]+", "_", title.strip().lower())
    return _ALIASES.get(name, name)


def _kind_of(cells: Mapping[str, Any]) -> Any:
    filled = {name for name, cell in cells.items() if cell not in (None, "")}
    # Tables of plain products have such columns too: a label, or a convolution's one group.
    groups = cells.get("groups")
    if "kind" not in filled and (str(groups) == "1" or (isinstance(groups, str) and groups[:1].isalpha())):
        filled.discard("groups")
    return kind_with(filled | ({"m"} if "shape" in filled else set()))


def columns_of(cells: Mapping[str, Any]) -> tuple[str, ...]:
    """Those that are read in a row with these cells."""
    return _OWN_COLUMNS[_kind_of(cells)]


def make_row(cells: Mapping[str, Any], defaults: Mapping[str, Any]) -> ShapeRow:
    kind = _kind_of({**cells, "groups": True} if defaults.get("groups") else cells)
    for name in ("m", "tokens"):
        if ranged := _RANGE.fullmatch(str(cells.get(name))):
            cells = {**cells, f"min_{name}": ranged[1], name: ranged[2]}
    if (bias := cells.get("bias")) and (text := str(bias).strip())[:1].isdigit() and text not in _TRUTH:
        length = typed_number("bias", bias)  # some lists give its length
        if length > 1 and length != typed_number("n", cells.get("n") or length):
            raise InputError(f"bias must be true, false or the length N, not {bias!r}")
        cells = {**cells, "bias": length > 0}
    values = {
        name: _typed(name, cell)
        for name, cell in cells.items()
        if name in _OWN_COLUMNS[kind] and cell not in (None, "")
    }
    if "shape" in values:
        values = parse_sizes(str(values.pop("shape"))[:100]) | values
    group, count = str(values.pop("group", "")), whole_number("count", values.pop("count", 1))
    if group.lower().rstrip(":") in ("total", "sum", "grand total"):
        raise InputError("this looks like a row of totals; remove it, or rename its group")
    flags = {name: values.pop(name) for name in _FOREIGN_FLAGS if name in values.keys() - field_names(kind)}
    if "trans_a" in flags or "trans_b" in flags:
        values.setdefault("layout", "".join("nt"[flags.get(name, False)] for name in ("trans_a", "trans_b")))
    if flags.get("bpreshuffle"):
        raise InputError("pre-shuffled weights are not supported")
    of_a_model = cells.get(OF_A_MODEL) is True  # whose rows have been given the options already
    given = values if of_a_model else {**defaults, **values}
    workload: Any = workload_with(kind, given)
    if flags.get("scaleab") and not workload.in_type.scaled:
        raise InputError(f"per-tensor scales are for fp8, not {workload.dtype}")
    if flags.get("bias") and "bias" not in (steps := getattr(workload, "epilogue", ())):
        workload = workload_with(kind, {**given, "epilogue": ("bias", *steps)})
    assumed = tuple(name for name in ("dtype", "layout") if name not in values and name not in defaults)
    return ShapeRow(workload, group, count, assumed, of_a_model)


def _typed(name: str, cell: Any) -> Any:
    if name in _NUMBERS or name in _ROUTED_NUMBERS:
        return typed_number(name, cell)
    is_flag = name in _FLAGS or name == "interleaved"
    if is_flag and str(cell).strip().lower() not in _TRUTH:
        raise InputError(f"{name} must be true or false, not {cell!r}")
    return _TRUTH[str(cell).strip().lower()] if is_flag else cell


def typed_number(name: str, value: Any) -> int:
    if type(value) is int or (type(value) is str and len(value) < 20 and value.isascii() and value.isdigit()):
        return int(value)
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
