"""What the BLAS-like formats share: `D = activation(alpha * A @ B + beta * C + bias)`, often column-major."""

from collections.abc import Mapping
from typing import Any

from metasched.errors import InputError
from metasched.workload import dtype_of

_COUNTERPARTS = {"m": "n", "lda": "ldb", "stride_a": "stride_b"}


def transposed(values: Mapping[str, Any]) -> dict[str, Any]:
    """A column-major `A @ B` lies in memory as the row-major `B.T @ A.T`, so A and B change places."""
    swaps = _COUNTERPARTS | {second: first for first, second in _COUNTERPARTS.items()}
    return {swaps.get(name, name): value for name, value in values.items()} | {
        "layout": values["layout"][::-1]
    }


def types(a: str, b: str, out: str, tf32: bool = False) -> dict[str, Any]:
    if dtype_of(a) != dtype_of(b):
        raise InputError(f"inputs of two types, {a} and {b}, are not supported")
    return {
        "dtype": a,
        "out_dtype": out,
        "precision": "tf32" if tf32 and dtype_of(a).name == "float32" else None,
    }


def epilogue(
    alpha: Any = 1, beta: Any = 0, bias: bool = False, activation: str = "", in_place: bool = True
) -> dict[str, Any]:
    """`in_place` says that C and D are one matrix."""
    try:
        alpha, beta = float(alpha), float(beta)
    except ValueError as error:
        raise InputError(f"alpha and beta must be numbers, not {alpha!r} and {beta!r}") from error
    if beta not in (0, 1):
        raise InputError(f"beta is {beta:g}, and only 0 and 1 are supported")
    # Accumulating comes last in a workload, so it cannot stand for a sum that an activation follows.
    accumulate = bool(beta) and in_place and not activation
    steps = [f"scale({alpha!r})"] * (alpha != 1) + ["bias"] * bias + ["add"] * (bool(beta) and not accumulate)
    return {"epilogue": "+".join([*steps, activation] if activation else steps), "accumulate": accumulate}
