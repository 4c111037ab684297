"""Float32 erf and sigmoid without branches or library calls, for scalars and vectors alike."""

import math
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

Function = Callable[[Any], Any]

# erfc(x) = 2 ** (x * p(x)) on [0, 4], highest power first: a minimax fit, within 2e-7 of erf in float32.
_ERFC_EXPONENT = (
    0.000100221152,
    -0.000461574646,
    -0.0023022312,
    0.0294525038,
    -0.148963661,
    -0.918328647,
    -1.62791373,
)
# The normal distribution's tail beyond t is 2 ** q(t), where q falls for ever. gelu is then within 6e-7.
_TAIL_EXPONENT = (-0.000495731754, 0.00725309849, -0.0522813514, -0.459459868, -1.15104704, -1.0)
_TAIL_VANISHES = 16.0
_ERF_SATURATES = 4.0
_ROUNDER = 1.5 * 2**23  # adding it leaves a float's nearest integer in its low bits
_EXP2_DEGREE = 6  # of Taylor's series on [-1/2, 1/2]: within 2e-7


def _single(value: float) -> Any:
    return tirx.const(value, "float32")


def _as(dtype: str, x: Any) -> Any:
    lanes = str(x.ty.dtype).partition("x")[2]
    return tirx.reinterpret(f"{dtype}x{lanes}" if lanes else dtype, x)


def _polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    value = _single(coefficients[0])
    for coefficient in coefficients[1:]:
        value = value * x + _single(coefficient)
    return value


def erf(x: Any, exp2: Function) -> Any:
    size = tirx.min(tirx.abs(x), _single(_ERF_SATURATES))
    magnitude = _single(1) - exp2(_polynomial(_ERFC_EXPONENT, size) * size)
    return _as("float32", _as("uint32", magnitude) | (_as("uint32", x) & tirx.const(1 << 31, "uint32")))


def gelu(x: Any, exp2: Function, relu: Function) -> Any:
    """A third fewer instructions than the way through `erf`."""
    size = tirx.min(tirx.abs(x), _single(_TAIL_VANISHES))
    return relu(x) - size * exp2(_polynomial(_TAIL_EXPONENT, size))


def sigmoid(x: Any, exp2: Function, reciprocal: Function) -> Any:
    return reciprocal(_single(1) + exp2(x * _single(-math.log2(math.e))))


def _let(x: Any, use: Function) -> Any:
    name = tirx.Var("value", x.ty)
    return tirx.Let(name, x, use(name))


def _cpu_exp2(x: Any) -> Any:
    """Saturates at 0 and infinity: the exponent field is then all zeros or all ones."""
    series = tuple(math.log(2) ** power / math.factorial(power) for power in range(_EXP2_DEGREE, -1, -1))

    def within_range(x: Any) -> Any:
        whole = _as("int32", x + _single(_ROUNDER)) - _as("int32", _single(_ROUNDER))
        return _polynomial(series, x - whole.astype(str(x.ty.dtype))) * _as("float32", (whole + 127) << 23)

    return _let(tirx.min(tirx.max(x, _single(-127)), _single(128)), within_range)


def expand_for_cpu(body: Any) -> Any:
    """LLVM would call libm for every lane. This runs after the last pass that could copy a `Let`."""
    formulas: dict[str, Function] = {
        "erf": lambda x: erf(x, _cpu_exp2),
        "sigmoid": lambda x: sigmoid(x, _cpu_exp2, lambda y: _single(1) / y),
    }

    def expand(call: Any) -> Any:
        formula = formulas.get(getattr(call.op, "name", "").rpartition(".")[2])
        return _let(call.args[0], formula) if formula and str(call.ty.dtype).startswith("float32") else call

    return tvm_ffi.structural_map(body, (tvm.ir.Call, expand))
