"""Products whose rows are sorted by group."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from metasched.errors import InputError
from metasched.workload.dtypes import DTYPES
from metasched.workload.operand import Operand, OperandRole
from metasched.workload.routed import Product, Routed
from metasched.workload.routing import UNIFORM


@dataclass(frozen=True, repr=False)
class GroupedMatmul(Routed):
    """`kernel(a, b, ends)`, where group `g` owns the rows from `ends[g - 1]` up to `ends[g]` of the M.

    - `nt`: a is [M,K], b is [groups,N,K], and `c[rows] = a[rows] @ b[g].T`.
    - `nn`: b is [groups,K,N], and `c[rows] = a[rows] @ b[g]`.
    - `tn`: a is [M,N], b is [M,K], and `c[g] = a[rows].T @ b[rows]`: the gradient of the weights.

    `m` may be a range, or start at `min_m`. `routing` is the spread of rows on which kernels are timed.
    """

    kind: ClassVar[str] = "grouped"
    sizes: ClassVar[tuple[str, ...]] = ("m", "n", "k", "groups")
    layouts: ClassVar[tuple[str, ...]] = ("nt", "nn", "tn")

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
        self._set(
            "out_dtype", self.dtype if self.out_dtype is None else self._float("out_dtype", self.out_dtype)
        )
        if self.scaling:
            raise InputError(f"GroupedMatmul has no fp8 inputs yet, and so no scaling={self.scaling}")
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
        return {"a": a, "b": b, "ends": ends, "c": c}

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
