"""A whole mixture-of-experts layer, after its router."""

import math
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.workload.dtypes import DTYPES, ELEMENT_TYPES
from metasched.workload.matmul import MAX_EXTENT
from metasched.workload.operand import Operand, OperandRole
from metasched.workload.routed import Product, Routed
from metasched.workload.routing import UNIFORM

CLAMPED = "clamped_silu"
_PLAIN_GATES = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Gate:
    """`activation(gate) * up`, where `name` is a step of an epilogue. Or a clamped one, as in gpt-oss:

    `g * sigmoid(alpha * g) * (u + offset)`, where g is the gate up to `limit`, and u is up within ±`limit`.
    """

    name: str
    alpha: float = 1.702
    limit: float = 7.0
    offset: float = 1.0

    @classmethod
    def parse(cls, activation: Any) -> Self:
        text = str(activation).lower().replace(" ", "").replace("-", "_")
        if text in _PLAIN_GATES:
            return cls(_PLAIN_GATES[text])
        number = r"([0-9]*\.?[0-9]+)"
        if match := re.fullmatch(
            rf"(?:{CLAMPED}|gpt_oss)(?:\({number},{number}(?:,([01])(?:\.0)?)?\))?", text
        ):
            gate = cls(CLAMPED, *(float(each) for each in match.groups() if each))
            if all(1e-3 <= each <= math.sqrt(MAX_EXTENT) for each in (gate.alpha, gate.limit)):
                return gate
        raise InputError(
            f"unknown activation {activation!r}; use silu, gelu, gelu_tanh, {CLAMPED} as in gpt-oss, "
            f"{CLAMPED}(alpha,limit) with two positive numbers, "
            f"or {CLAMPED}(alpha,limit,0) to add nothing to up"
        )

    def __str__(self) -> str:
        constants = f"{self.alpha!r},{self.limit!r}" + ",0" * (not self.offset)
        return self.name if self == Gate(self.name) else f"{self.name}({constants})"


@dataclass(frozen=True, repr=False)
class Experts(Routed):
    """`kernel(x, gate_up, down, ids, routing_weights)`, with the operands of transformers' experts.

    x is [tokens,hidden], gate_up [experts,2*inner,hidden], down [experts,hidden,inner], and the other two
    [tokens,top_k]. An id that names no expert adds nothing. Layout `nn` stores both weights transposed.
    `interleaved` alternates the gate's rows with up's. `bias` adds `gate_up_bias=` and `down_bias=`.
    `tokens` may be a range, or start at `min_tokens`. `routing` is the spread on which kernels are timed.
    """

    kind: ClassVar[str] = "experts"
    sizes: ClassVar[tuple[str, ...]] = ("tokens", "hidden", "inner", "experts", "top_k")
    layouts: ClassVar[tuple[str, ...]] = ("nt", "nn")

    tokens: int
    hidden: int
    inner: int
    experts: int
    top_k: int
    dtype: Any = "float32"
    activation: str = "silu"
    _: KW_ONLY
    layout: str = "nt"
    interleaved: bool = False
    bias: bool = False
    min_tokens: int | None = None
    weights: str | None = None
    scaling: str | None = None
    routing: str | Sequence[int] = UNIFORM

    def __post_init__(self) -> None:
        self._normalise()
        whole_number("tokens x top_k", self.slots, most=MAX_EXTENT)
        self._set("activation", str(Gate.parse(self.activation)))
        for name in ("interleaved", "bias"):
            if getattr(self, name) not in (False, True):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}")
            self._set(name, bool(getattr(self, name)))
        self._check_operands()

    @property
    def group_count(self) -> int:
        return self.experts

    @property
    def fan_out(self) -> int:
        return self.top_k

    @property
    def gate(self) -> Gate:
        return Gate.parse(self.activation)

    @property
    def products(self) -> tuple[Product, ...]:
        return Product("gate_up", 2 * self.inner, self.hidden), Product("down", self.hidden, self.inner)

    @cached_property
    def operands(self) -> dict[str, Operand]:
        # Routers differ in the types that they give, and the widest holds them all exactly.
        found = [
            self._rows("x", self.in_type, self.hidden),
            *map(self._weights, self.products),
            self._rows("ids", ELEMENT_TYPES["int64"], self.top_k, role=OperandRole.INDEX, widens=("int32",)),
            self._rows("routing_weights", DTYPES["float32"], self.top_k, widens=("bfloat16", "float16")),
            self._rows("y", self.in_type, self.hidden, role=OperandRole.OUTPUT, passed_by="out", alias="out"),
        ]
        for name, n, _ in self.products if self.bias else ():
            found.append(Operand.dense(f"{name}_bias", self.in_type, (self.experts, n), passed_by="keyword"))
        return {each.name: each for each in found}

    def _words(self) -> list[str]:
        return [self.activation] + ["interleaved"] * self.interleaved + ["bias"] * self.bias
