"""What `weights=` and `scaling=` ask of a matmul, and the operands that they give it."""

from typing import Any, Protocol

from metasched.errors import InputError
from metasched.integers import ceil_div
from metasched.workload.dtypes import DTYPES
from metasched.workload.formats import Packing, format_of
from metasched.workload.operand import ROWS, Operand, OperandRole

SCALINGS = ("tensor", "row", "block")
SCALE_BLOCK = 128  # along K for A, and along N and K for B
# With these weights, 16-bit activations are rounded to fp8 on the way in.
ROUNDED_WITH = {"row": "fp8", "block": "fp8:b128"}
LARGEST_FP8 = 448
LEAST_SCALE_EXPONENT = -100  # of the scale of rounded activations, which a group of zeros has


class _Product(Protocol):
    """The fields of a `Matmul` that matter here."""

    def __getattribute__(self, name: str, /) -> Any: ...


def checked_quantization(product: _Product) -> tuple[str | None, str]:
    """Its `weights` and `scaling` in their canonical spelling."""
    scaling = str(product.scaling or "tensor").strip().lower()
    if scaling not in SCALINGS:
        raise InputError(f"unknown scaling {product.scaling!r}; use one of {', '.join(SCALINGS)}")
    weights = None if product.weights in (None, "") else format_of(product.weights).name
    if scaling != "tensor" and not product.in_type.scaled and weights != ROUNDED_WITH[scaling]:
        raise InputError(
            f"scaling {scaling} is for dtype fp8, not {product.dtype}; or give weights "
            f"{ROUNDED_WITH[scaling]}, and 16-bit activations are rounded to fp8 on the way in"
        )
    if weights is None and scaling == "tensor":
        return weights, scaling
    subject = f"{weights} weights need" if weights else f"scaling {scaling} needs"
    if weights and product.dtype not in ("float16", "bfloat16"):
        raise InputError(f"{subject} dtype f16 or bf16 for the activations, not {product.dtype}")
    if product.layout != "nt":
        raise InputError(f"{subject} layout nt, where B is [N,K]; not {product.layout}")
    if product.batch > 1:
        raise InputError(f"{subject} batch 1, not {product.batch}")
    if weights and (product.ldb, product.stride_b) != (None, None):
        raise InputError("packed weights have no pitch or stride; leave out ldb")
    if weights:
        Packing(format_of(weights), product.n, product.k)  # refuses what the format cannot hold
    return weights, scaling


def quantized_operands(product: _Product) -> dict[str, Operand]:
    """Those that replace or join the plain product's."""
    if product.weights:
        packing = Packing(format_of(product.weights), product.n, product.k)
        return {"b": Operand.dense("b", DTYPES["int32"], (packing.tiles, packing.tile_words), packed=packing)}
    if product.scaling == "tensor":
        return {}
    blocks = ceil_div(product.k, SCALE_BLOCK)
    shapes: dict[str, tuple[int, ...]] = (
        {"scale_a": (product.m, 1), "scale_b": (product.n,)}
        if product.scaling == "row"
        else {"scale_a": (product.m, blocks), "scale_b": (ceil_div(product.n, SCALE_BLOCK), blocks)}
    )
    return {
        name: Operand.dense(
            name,
            DTYPES["float32"],
            shape,
            role=OperandRole.SCALE,
            passed_by="keyword",
            run_time_rows=ROWS if name == "scale_a" and product.min_m else None,
        )
        for name, shape in shapes.items()
    }
