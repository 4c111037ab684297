"""The log that cuBLASLt writes with CUBLASLT_LOG_LEVEL=2 or more."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from metasched.errors import InputError
from metasched.shape_files.rows import RawRows
from metasched.shape_files.traces import blas

MARK = "[cublasLt]"
# cuBLAS's own calls arrive under names such as cublasLtTSTMatmul. Level 5 repeats each as an [Api] line.
_CALL = re.compile(r"\[cublasLt\]\[\d+\]\[Trace\]\[cublasLt\w*Matmul\](.*)")
# Addresses and the chosen algorithm differ between calls of one product.
_INCIDENTAL = re.compile(r"\w+=0[xX][0-9a-fA-F]+|algo=\[[^\]]*\]|workSpaceSizeInBytes=\d+")
_TYPES = {"R_16F": "f16", "R_16BF": "bf16", "R_32F": "f32", "R_64F": "f64"}
_TYPES |= {"R_8F_E4M3": "fp8", "R_8I": "int8", "R_32I": "int32"}
_ACTIVATIONS = {"": "", "DEFAULT": "", "RELU": "relu", "GELU": "gelu_tanh"}
# By the scale modes of A and B. A holds the weights, since the operands change places.
_SCALINGS = {
    ("SCALAR_32F", "SCALAR_32F"): None,
    ("OUTER_VEC_32F", "OUTER_VEC_32F"): "row",
    ("BLK128x128_32F", "VEC128_32F"): "block",
}


def cublaslt_rows(text: str) -> RawRows:
    calls: dict[str, list[int]] = {}  # the first line of each, and its count
    for number, line in enumerate(text.split("\n"), 1):
        if call := _CALL.search(line):
            calls.setdefault(_INCIDENTAL.sub("", call[1]), [number, 0])[1] += 1
    if not calls:
        raise InputError("this cuBLASLt log traces no matmul; write it with CUBLASLT_LOG_LEVEL=2")
    for arguments, (number, count) in calls.items():
        yield f"line {number}", partial(_named_values, arguments, count)


def _pairs(text: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=([\w.+?-]+)", text))


def _named_values(arguments: str, count: int) -> dict[str, Any]:
    parts = {name: _pairs(body) for name, body in re.findall(r"(\w+)[dD]esc=\[([^\]]*)\]", arguments)}
    try:
        a, b, d, compute = parts["A"], parts["B"], parts.get("D") or parts["C"], parts["compute"]
        values = _sizes(a, b, d, compute)
        names = [_TYPES.get(each["type"], each["type"]) for each in (a, b, d)]
    except KeyError as error:
        raise InputError(f"the call does not describe {error.args[0]}; the line may be cut short") from error
    words = compute.get("epilogue", "").removeprefix("EPILOGUE_").split("_")
    if (activation := "_".join(word for word in words if word != "BIAS")) not in _ACTIVATIONS:
        raise InputError(f"{compute['epilogue']} is not supported")
    modes = compute.get("aScaleMode", "SCALAR_32F"), compute.get("bScaleMode", "SCALAR_32F")
    if modes not in _SCALINGS:
        raise InputError(f"the scale modes {' and '.join(modes)} are not supported")
    call = _pairs(arguments)
    if call.get("beta") == "?":
        raise InputError("the log does not give beta, so it is unknown whether the product adds to C")
    values |= blas.types(names[0], names[1], names[2], tf32="TF32" in compute.get("computeType", ""))
    values |= blas.epilogue(
        1, call.get("beta", 0), "BIAS" in words, _ACTIVATIONS[activation], call.get("outOfPlace") != "1"
    )
    return values | {"scaling": _SCALINGS[modes], "count": count}


def _row_major(matrix: Mapping[str, str]) -> bool:
    if (order := matrix.get("order", "COL").removeprefix("ORDER_")) not in ("COL", "ROW"):
        raise InputError(f"the memory order {order} is not supported")
    return order == "ROW"


def _sizes(
    a: Mapping[str, str], b: Mapping[str, str], d: Mapping[str, str], compute: Mapping[str, str]
) -> dict[str, Any]:
    turned = [compute.get(name, "OP_N") != "OP_N" for name in ("transa", "transb")]
    # An input that is stored in the other order than D is transposed once more.
    letters = [
        "nt"[flag ^ (_row_major(each) != _row_major(d))] for flag, each in zip(turned, (a, b), strict=True)
    ]
    values = {"m": d["rows"], "n": d["cols"], "k": a["rows" if turned[0] else "cols"]}
    values |= {"layout": "".join(letters), "batch": d.get("batchCount", "1")}
    for name, matrix in zip("abc", (a, b, d), strict=True):
        values |= {f"ld{name}": matrix["ld"], f"stride_{name}": matrix.get("stridedBatchOffset", "0")}
    return values if _row_major(d) else blas.transposed(values)
