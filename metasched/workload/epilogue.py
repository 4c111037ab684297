"""Elementwise steps fused after the product.

A step is written once, against `Math`. That one formula becomes TIR in the kernels, NumPy in the CPU
reference, and CUDA C in the GPU reference and baseline. To add a step, add a row to `OPS`.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from metasched.errors import InputError
from metasched.workload.dtypes import DType, dtype_of

# In a schedule each such step repeats the expression before it several times.
MAX_STEPS, MAX_ROUNDING_STEPS = 8, 3


class Math(Protocol):
    """Functions on values that support `+`, `-` and `*` with each other and with Python numbers."""

    def relu(self, x: Any) -> Any: ...
    def erf(self, x: Any) -> Any: ...
    def sigmoid(self, x: Any) -> Any: ...
    def round_to(self, x: Any, dtype: DType) -> Any: ...


@dataclass(frozen=True)
class Op:
    name: str
    formula: Callable[..., Any]  # (math, x, the operand's element or the arguments)
    operand: Literal["scalar", "row", "matrix"] | None = None
    defaults: tuple[Any, ...] = ()  # one for each argument; None where it must be given
    exact: bool = False  # maps small integers to integers without rounding


def _gelu_tanh(f: Math, x: Any) -> Any:
    # (1 + tanh(u)) / 2 = sigmoid(2u)
    slope = 2 * math.sqrt(2 / math.pi)
    return x * f.sigmoid(x * (x * x * (0.044715 * slope) + slope))


OPS = {
    op.name: op
    for op in (
        Op("scale", lambda f, x, alpha, beta: x * alpha + beta, defaults=(None, 0), exact=True),
        Op("bias", lambda f, x, bias: x + bias, operand="row", exact=True),
        Op("relu", lambda f, x: f.relu(x), exact=True),
        Op("gelu", lambda f, x: x * (f.erf(x * math.sqrt(0.5)) * 0.5 + 0.5)),
        Op("gelu_tanh", _gelu_tanh),
        Op("silu", lambda f, x: x * f.sigmoid(x)),
        Op("add", lambda f, x, other: x + other, operand="matrix", exact=True),
        Op("mul", lambda f, x, other: x * other, operand="matrix", exact=True),
        Op("cast", lambda f, x, dtype: f.round_to(x, dtype), defaults=(None,)),
    )
}
_ALIASES = {"gelu_erf": "gelu", "swish": "silu"}
_TENSOR_SCALE = Op("tensor_scale", OPS["mul"].formula, operand="scalar", exact=True)


@dataclass(frozen=True)
class Step:
    op: Op
    arguments: tuple[Any, ...] = ()
    operand: str | None = None  # the name under which the caller passes it

    def __str__(self) -> str:
        written = ",".join(getattr(argument, "name", None) or repr(argument) for argument in self.arguments)
        return f"{self.op.name}({written})" if written else self.op.name

    @property
    def exact(self) -> bool:
        return self.op.exact and all(isinstance(argument, int) for argument in self.arguments)

    def __call__(self, functions: Math, x: Any, elements: Mapping[str, Any]) -> Any:
        extra = (elements[self.operand],) if self.operand else self.arguments
        return self.op.formula(functions, x, *extra)


TENSOR_SCALES = (Step(_TENSOR_SCALE, operand="scale_a"), Step(_TENSOR_SCALE, operand="scale_b"))
ACCUMULATE = Step(OPS["add"], operand="c")


def gate_steps(activation: str) -> tuple[Step, Step]:
    """They take the gate's sum to the gated product. Their operand `up` is the other sum."""
    return Step(OPS[activation]), Step(OPS["mul"], operand="up")


def parse_steps(epilogue: str | Iterable[str] | None) -> tuple[Step, ...]:
    """Steps from `"bias+gelu"` or `("bias", "gelu")`. A second `add` takes its tensor as `add2`."""
    many = isinstance(epilogue, Iterable) and not isinstance(epilogue, str)
    steps: list[Step] = []
    for text in epilogue if many and epilogue is not None else [epilogue or ""]:
        if not isinstance(text, str):
            raise InputError(f"an epilogue is a string or a sequence of strings, not {epilogue!r}")
        if text.strip().lower() in ("", "none"):
            continue
        for word in re.split(r"\+(?![^(]*\))", text):  # a plus inside brackets is a sign
            op, arguments = _parse_step(word)
            earlier = sum(step.op is op for step in steps)
            operand = f"{op.name}{earlier + 1 if earlier else ''}" if op.operand else None
            steps.append(Step(op, arguments, operand))
    if len(steps) > MAX_STEPS or sum(not step.op.exact for step in steps) > MAX_ROUNDING_STEPS:
        raise InputError(
            f"an epilogue has at most {MAX_STEPS} steps, {MAX_ROUNDING_STEPS} of them gelu, silu or cast"
        )
    return tuple(steps)


def _parse_step(word: str) -> tuple[Op, tuple[Any, ...]]:
    match = re.fullmatch(r"\s*([\w-]+)\s*(?:\((.*)\))?\s*", word)
    name = match[1].lower().replace("-", "_") if match else ""
    op = OPS.get(_ALIASES.get(name, name))
    if match is None or op is None:
        raise InputError(f"unknown epilogue step {word.strip()!r}; use {', '.join(OPS)}, joined by '+'")
    given = match[2].split(",") if match[2] and match[2].strip() else []
    if len(given) > len(op.defaults) or None in op.defaults[len(given) :]:
        raise InputError(
            f"wrong arguments in epilogue step {word.strip()!r}; "
            "write scale(alpha) or scale(alpha,beta), cast(dtype), and the others without brackets"
        )
    read = _cast_type if op.name == "cast" else _number
    return op, (*map(read, given), *op.defaults[len(given) :])


def _number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not abs(value) < 2**31:
        raise InputError(f"epilogue argument {text.strip()!r} must be a number of magnitude below 2**31")
    return int(value) if value.is_integer() else value


def _cast_type(text: str) -> DType:
    dtype = dtype_of(text)
    if not dtype.is_float or dtype.scaled:
        raise InputError(f"cast({text.strip()}) is not supported; cast to a float of 16 bits or more")
    return dtype
