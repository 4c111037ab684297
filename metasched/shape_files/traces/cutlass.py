"""The table that the CUTLASS profiler writes, in which each operand has a type and an order."""

from collections.abc import Mapping
from typing import Any

from metasched.errors import InputError
from metasched.shape_files.traces import blas

HEADER = {"provider", "operationkind", "operation"}


def named_values(cells: Mapping[str, str]) -> dict[str, Any]:
    for name in ("operationkind", "gemm_kind"):
        if cells.get(name, "gemm").lower() not in ("gemm", "universal"):
            raise InputError(f"{cells[name]} is not supported; only a plain gemm is")
    # Early releases have no D, and write their result in the form of C.
    (a, a_order), (b, b_order), (d, d_order) = (
        _operand(cells[name]) for name in ("a", "b", "d" if "d" in cells else "c")
    )
    values = {name: cells.get(name) for name in ("m", "n", "k", "lda", "ldb", "ldc")}
    values["layout"] = "".join("n" if order == d_order else "t" for order in (a_order, b_order))
    # Tensor cores multiply float32 as tf32.
    tf32 = a == "tf32" or cells.get("op_class", "").lower() == "tensorop"
    a, b, d = ("f32" if name == "tf32" else name for name in (a, b, d))
    return {
        **(values if d_order == "row" else blas.transposed(values)),
        **blas.types(a, b, d, tf32),
        **blas.epilogue(cells.get("alpha") or 1, cells.get("beta") or 0),
        "batch": cells.get("batch_count"),
    }


def _operand(cell: str) -> tuple[str, str]:
    dtype, _, order = cell.lower().partition(":")
    if order not in ("row", "column"):
        raise InputError(f"an operand must be a type with :row or :column, not {cell[:40]!r}")
    return dtype, order
