"""Products whose rows are sorted by group."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from metasched.errors import InputError
from metasched.integers import ceil_div
from metasched.workload.dtypes import DTYPES
from metasched.workload.operand import Operand, OperandRole
from metasched.workload.quantized import SCALE_BLOCK
from metasched.workload.routed import FLOATS, Product, Routed
from metasched.workload.routing import UNIFORM


@dataclass(frozen=True, repr=False)
class GroupedMatmul(Routed):
    """`kernel(a, b, ends)`, where group `g` owns the rows from `ends[g - 1]` up to `ends[g]` of the M.

    - `nt`: a is [M,K], b is [groups,N,K], and `c[rows] = a[rows] @ b[g].T`.
    - `nn`: b is [groups,K,N], and `c[rows] = a[rows] @ b[g]`.
    - `tn`: a is [M,N], b is [M,K], and `c[g] = a[rows].T @ b[rows]`: the gradient of the weights.

    fp8 inputs take `scale_a=` and `scale_b=`: a number and [groups], or with `scaling="row"` [M] and
    [groups,N], or with `scaling="block"` [M,K/128] and [groups,N/128,K/128].
    `m` may be a range, or start at `min_m`. `routing` is the spread of rows on which kernels are timed.
    """

    kind: ClassVar[str] = "grouped"
    sizes: ClassVar[tuple[str, ...]] = ("m", "n", "k", "groups")
    layouts: ClassVar[tuple[str, ...]] = ("nt", "nn", "tn")
    dtypes: ClassVar[tuple[str, ...]] = (*FLOATS, "float8_e4m3fn")

    m: int
    n: int
    k: int
    groups: int
    dtype: Any = "float32"
    out_dtype: Any = None
    layout: str = "nt"
    _: KW_ONLY
    min_m: int | None = None
    weights: str | None = None
    scaling: str | None = None
    routing: str | Sequence[int] = UNIFORM

    def __post_init__(self) -> None:
        self._normalise()
        usual = "bfloat16" if self.in_type.scaled else self.dtype
        self._set(
            "out_dtype",
            self._one_of("out_dtype", usual if self.out_dtype is None else self.out_dtype, FLOATS),
        )
        if self.in_type.scaled:
            self._set("scaling", self.scaling or "tensor")
            if self.layout != "nt":
                raise InputError(f"fp8 inputs need layout nt, not {self.layout}")
        elif self.scaling and not self.weights:
            raise InputError(f"scaling={self.scaling} needs dtype fp8, or fp8 weights")
        self._check_operands()

    @property
    def group_count(self) -> int:
        return self.groups

    @property
    def fan_out(self) -> int:
        return 1

    @property
    def products(self) -> tuple[Product, ...]:
        return (Product("c" if self.layout == "tn" else "b", self.n, self.k),)

    @cached_property
    def operands(self) -> dict[str, Operand]:
        result: dict[str, Any] = {"role": OperandRole.OUTPUT, "passed_by": "out", "alias": "out"}
        out_type = DTYPES[self.out_dtype]
        if self.layout == "tn":
            a, b = self._rows("a", self.in_type, self.n), self._rows("b", self.in_type, self.k)
            c = Operand.dense("c", out_type, (self.groups, self.n, self.k), **result)
        else:
            a, b = self._rows("a", self.in_type, self.k), self._weights(self.products[0])
            c = self._rows("c", out_type, self.n, **result)
        ends = Operand.dense("ends", DTYPES["int32"], (self.groups,), role=OperandRole.INDEX)
        return {"a": a, "b": b, "ends": ends, "c": c} | (self._scales() if self.in_type.scaled else {})

    @property
    def scale_height(self) -> int:
        """The rows of a group's fp8 matrix that share a scale."""
        return {"row": 1, "block": SCALE_BLOCK}.get(self.scaling or "", self.n)

    def _scales(self) -> dict[str, Operand]:
        details: dict[str, Any] = {"role": OperandRole.SCALE, "passed_by": "keyword"}
        single, blocks = DTYPES["float32"], ceil_div(self.k, self.scale_width(self.k))
        shapes = {"tensor": (), "row": (self.n,), "block": (ceil_div(self.n, SCALE_BLOCK), blocks)}
        return {
            "scale_a": Operand.dense("scale_a", single, (), **details)
            if self.scaling == "tensor"
            else self._rows("scale_a", single, blocks, **details),
            "scale_b": Operand.dense("scale_b", single, (self.groups, *shapes[str(self.scaling)]), **details),
        }

    def gradients(self) -> tuple[Self, Self]:
        """`dA = kernel(dC, b, ends)`, and `dB = kernel(dC, a, ends)`, or `kernel(a, dC, ends)` for `nn`."""
        if self.weights or self.layout == "tn" or self.out_dtype != self.dtype:
            raise InputError(f"gradients need layout nt or nn, plain weights and one dtype; not {self}")
        turned = replace(self, n=self.k, k=self.n)
        if self.layout == "nt":
            return replace(turned, layout="nn"), replace(self, layout="tn")
        return replace(turned, layout="nt"), replace(turned, layout="tn")

    def _words(self) -> list[str]:
        return [f"->{DTYPES[self.out_dtype].short}"] * (self.out_dtype != self.dtype)
