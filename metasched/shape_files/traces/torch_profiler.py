"""The Chrome traces of `torch.profiler`, recorded with `record_shapes=True`."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from metasched.errors import InputError
from metasched.integers import ceil_div
from metasched.shape_files.rows import RawRows, Reading
from metasched.shape_files.traces import blas

MARK = '"traceEvents"'
# linear, matmul and einsum all end in these. The second lot take what is added as their first argument.
_PLAIN = ("mm", "bmm", "_int_mm", "_scaled_mm")
_ADDING = ("addmm", "addmm_", "baddbmm", "baddbmm_", "_addmm_activation", "addmv", "addmv_")
_OTHER_PRODUCTS = re.compile(
    r"(?:mm|gemm)(?:_|$)|::_?\w+_linear|::_linear|triton_tem|^aten::convolution$|^aten::scaled_dot"
)
_FIELDS = ("Input Dims", "Input Strides", "Input type", "Concrete Inputs")
_SCALAR_TYPES = {"5": "f16", "6": "f32", "7": "f64", "15": "bf16"}  # c10::ScalarType


def profiler_rows(trace: Mapping[str, Any], reading: Reading) -> RawRows:
    try:
        calls = Counter(_calls(trace["traceEvents"], reading))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError("its traceEvents are not as PyTorch's profiler writes them") from error
    if not calls:
        raise InputError("this profiler trace has no matmul of PyTorch's; record ProfilerActivity.CPU too")
    for (name, arguments), count in calls.items():
        fields = json.loads(arguments)
        if fields[0] is None:
            raise InputError("this profiler trace has no shapes; record it with record_shapes=True")
        yield f"aten::{name} of {fields[0]}", partial(_named_values, name, fields, count)


def _calls(events: Sequence[Any], reading: Reading) -> Iterator[tuple[str, str]]:
    """A product that runs inside another is a part of how that one is computed."""
    busy_until: dict[tuple[Any, Any], float] = {}
    others = Counter[str]()
    operators = [each for each in events if str(each.get("cat")).lower() in ("cpu_op", "operator")]
    for event in sorted(operators, key=lambda each: (float(each["ts"]), -float(each["dur"]))):
        name, thread = event["name"].strip().removeprefix("aten::"), (event.get("pid"), event.get("tid"))
        if float(event["ts"]) < busy_until.get(thread, -1):
            continue
        if name in _PLAIN or name in _ADDING:
            busy_until[thread] = float(event["ts"]) + float(event["dur"])
            yield name, json.dumps([event.get("args", {}).get(field) for field in _FIELDS])
        elif _OTHER_PRODUCTS.search(event["name"]):
            others[event["name"]] += 1
    if others:
        reading.note("left out: " + ", ".join(f"{name} ({count} calls)" for name, count in others.items()))


def _named_values(name: str, fields: list[Any], count: int) -> dict[str, Any]:
    try:
        return _product(name, *fields) | {"count": count}
    except (IndexError, KeyError, TypeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError("its arguments are not as PyTorch's profiler writes them") from error


def _product(name: str, dims: Any, strides: Any, types: Any, scalars: Any) -> dict[str, Any]:
    first = int(name in _ADDING)
    dims, strides = ([[int(size) for size in each] for each in lists or ()] for lists in (dims, strides))
    a, b = dims[first], dims[first + 1]
    if name.startswith("addmv"):
        b, strides = [*b, 1], strides and [*strides[:2], [*strides[2], 1]]
    values = {"m": a[-2], "n": b[-1], "k": a[-1], "batch": a[0] if len(a) == 3 else 1}
    if strides:  # older releases of PyTorch record none
        stored = [_storage("a", a, strides[first]), _storage("b", b, strides[first + 1])]
        values |= stored[0][1] | stored[1][1] | {"layout": stored[0][0] + stored[1][0]}
    a_type, b_type = (each.removeprefix("c10::").replace("signed char", "int8") for each in types[first:][:2])
    scalars = [each for each in scalars or () if each != ""]
    # Where a call has an out_dtype, that is its first scalar.
    has_out_dtype = len(scalars) == {"_scaled_mm": 2, "_addmm_activation": -1}.get(name, 1 + 2 * first)
    out = _SCALAR_TYPES[scalars.pop(0)] if has_out_dtype else "int32" if name == "_int_mm" else a_type
    values |= blas.types(a_type, b_type, out)
    if name == "_scaled_mm":
        return values | {"scaling": _scaling(dims[2], dims[3], a[0], b[1]), "bias": bool(dims[4])}
    return values | (_added(name, dims[0], values, scalars) if first else {})


def _storage(name: str, shape: list[int], strides: list[int]) -> tuple[str, dict[str, int]]:
    """An operand's letter of the layout, and its pitch and stride."""
    (rows, columns), (down, across) = shape[-2:], strides[-2:]
    between = {f"stride_{name}": strides[0]} if len(shape) == 3 else {}
    if across == 1 and (down >= columns or rows == 1):
        return "n", {f"ld{name}": down} | between
    if down == 1 and (across >= rows or columns == 1):
        return "t", {f"ld{name}": across} | between
    return "n", {}  # PyTorch copies what BLAS cannot address


def _added(name: str, shape: list[int], sizes: Mapping[str, Any], scalars: list[str]) -> dict[str, Any]:
    beta, alpha = map(float, scalars[:2] or (1, 1))
    activation = ("gelu_tanh" if scalars[2] == "True" else "relu") if name == "_addmm_activation" else ""
    result = [size for size in (sizes["batch"], sizes["m"], sizes["n"]) if size != 1]
    if beta == 1 and shape[-1:] == [sizes["n"]] and set(shape[:-1]) <= {1} and not name.endswith("_"):
        return blas.epilogue(alpha, 0, True, activation)
    if beta and [size for size in shape if size != 1] != result:
        raise InputError(f"adding {beta:g} times a tensor of shape {shape} is not supported")
    return blas.epilogue(alpha, beta, False, activation, in_place=name.endswith("_"))


def _scaling(a: list[int], b: list[int], m: int, n: int) -> str | None:
    if set(a + b) <= {1}:
        return None
    if (a, b) == ([m, 1], [1, n]):
        return "row"
    if len(a) == len(b) == 2 and a[0] == m and ceil_div(n, 128) in b:
        return "block"
    raise InputError(f"scales of the shapes {a} and {b} are not supported")
