"""The epilogue's functions as TIR expressions."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import tirx

from metasched.workload import DType, Step
from metasched.workload.epilogue import gate_steps


def storage_type(dtype: DType) -> str:
    """TVM misreads subnormal fp8 numbers, so they are loaded as bytes and decoded by `widened`."""
    return "uint8" if dtype.name == "float8_e4m3fn" else dtype.name


def widened(element: Any, dtype: DType) -> Any:
    """An element of `storage_type(dtype)` in the accumulator's type."""
    if storage_type(dtype) == dtype.name:
        return element.astype(dtype.accumulator.name)
    bits = element.astype("int32")
    size = bits & 0x7F
    # Four bits of exponent with a bias of 7, and three of fraction; all ones is NaN.
    normal = tirx.reinterpret("float32", tirx.Select(size == 0x7F, 0x7FC00000, (size << 20) + (120 << 23)))
    magnitude = tirx.Select(size < 8, size.astype("float32") * tirx.const(2**-9, "float32"), normal)
    return tirx.Select(bits < 0x80, magnitude, -magnitude)


class TirMath:
    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype.name

    def constant(self, value: float) -> Any:
        return tirx.const(value, self.dtype)

    def named(self, x: Any) -> Any:
        """A value that is used many times. A block must repeat it: TVM miscompiles `Let` in schedules."""
        return x

    def relu(self, x: Any) -> Any:
        zero = self.constant(0)
        return tirx.Select(x < zero, zero, x)  # keeps a NaN, unlike max

    def at_most(self, x: Any, limit: float) -> Any:
        return tirx.Select(x > limit, self.constant(limit), x)  # keeps a NaN, unlike min

    def erf(self, x: Any) -> Any:
        return tirx.erf(x)

    def sigmoid(self, x: Any) -> Any:
        return tirx.sigmoid(x)

    def round_to(self, x: Any, dtype: DType) -> Any:
        if dtype.name != "bfloat16":
            return x.astype(dtype.name).astype(self.dtype)
        # TVM drops a cast to bfloat16 and back, and its own rounding turns some NaNs into zero.
        single = x.astype("float32")
        bits = tirx.reinterpret("uint32", single)
        half, kept, nan = (tirx.const(mask, "uint32") for mask in (0x7FFF, 0xFFFF0000, 0x7FC00000))
        nearest_even = (bits + half + ((bits >> 16) & 1)) & kept
        return tirx.reinterpret("float32", tirx.Select(tirx.isnan(single), nan, nearest_even)).astype(
            self.dtype
        )

    def for_store(self, x: Any, dtype: DType) -> Any:
        return (self.round_to(x, dtype) if dtype.name == "bfloat16" else x).astype(dtype.name)


class _Typed:
    """Gives a formula's Python numbers the type of its values; TVM would make every float a float32."""

    def __init__(self, expression: Any, functions: TirMath) -> None:
        self.expression, self.functions = expression, functions

    def _plain(self, other: Any) -> Any:
        if isinstance(other, _Typed):
            return other.expression
        if self.functions.dtype.startswith("uint"):
            other %= 2**32
        return self.functions.constant(other)

    def _combine(self, operation: Callable[[Any, Any], Any], other: Any) -> "_Typed":
        pair, dtype = (self.expression, self._plain(other)), self.functions.dtype
        if dtype.startswith("float"):
            return _Typed(operation(*pair), self.functions)
        # The compilers assume that integers never overflow, unsigned ones included. In 64 bits these do not.
        exact = operation(*(tirx.reinterpret("int32", value).astype("int64") for value in pair))
        return _Typed(
            tirx.reinterpret(dtype, (exact & tirx.const(0xFFFFFFFF, "int64")).astype("uint32")),
            self.functions,
        )

    def __add__(self, other: Any) -> "_Typed":
        return self._combine(operator.add, other)

    def __sub__(self, other: Any) -> "_Typed":
        return self._combine(operator.sub, other)

    def __mul__(self, other: Any) -> "_Typed":
        return self._combine(operator.mul, other)

    def __rsub__(self, other: Any) -> "_Typed":
        return self._combine(lambda own, given: given - own, other)

    __radd__, __rmul__ = __add__, __mul__


class _TypedMath:
    def __init__(self, functions: TirMath) -> None:
        self.functions = functions

    def __getattr__(self, name: str) -> Any:
        function = getattr(self.functions, name)
        return lambda x, *rest: _Typed(function(x.expression, *rest), self.functions)


def apply_epilogue(steps: Sequence[Step], functions: TirMath, total: Any, elements: Mapping[str, Any]) -> Any:
    """The value to store, in the type of `functions`, from a sum and the operands' elements."""

    def typed(value: Any) -> _Typed:
        return _Typed(value.astype(functions.dtype), functions)

    operands = {name: typed(element) for name, element in elements.items()}
    value = total
    for step in steps:
        value = functions.named(step(_TypedMath(functions), typed(value), operands).expression)
    return value.astype(functions.dtype)


def apply_gate(activation: str, functions: TirMath, gate: Any, up: Any) -> Any:
    return apply_epilogue(gate_steps(activation), functions, gate, {"up": up})


def inverse_rms(squares: Any, count: int, epsilon: float) -> Any:
    """The factor of an RMSNorm, from the sum of a row's squares."""
    one, share, small = (tirx.const(each, str(squares.ty.dtype)) for each in (1, 1 / count, epsilon))
    return one / tirx.sqrt(squares * share + small)
