"""The inputs on which a function's kernels are checked."""

from typing import Any

import numpy as np
import tvm
from tvm import tirx

from metasched.kinds.function.accesses import Body, find_all, operator_name
from metasched.kinds.function.indices import Indices
from metasched.kinds.function.wrapping import prim_func
from metasched.measure.cases import Case
from metasched.workload import Function
from metasched.workload.function import Parameter, Use

# Small integers make sums exact, so that one missing term shows. Signed values take both sides of a
# condition. Positive ones give numbers where the others give NaN, as under a logarithm.
EXACT, SIGNED, POSITIVE = CASES = tuple(
    Case(name, seed, {}, 0.0) for seed, name in enumerate(("small-integer", "signed", "positive"), 1)
)

_PARTIAL = {"log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow", "asin", "acos", "acosh", "atanh"}
_DIVISIONS = tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod
_COMPARISONS = tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE


def _is_float(expression: Any) -> bool:
    return "float" in str(expression.ty.dtype)


class Inputs:
    def __init__(self, workload: Function) -> None:
        function = prim_func(workload)
        self._pairs = list(zip(workload.parameters, function.params, strict=True))
        self.body = Body(function)
        indices = Indices(function, self.body)
        self._index_bounds, self._scattering = indices.safe_bounds(), indices.scattering()

        values = [[*access.indices, access.value] for access in self.body.accesses if access.is_store]
        tests = [list(access.conditions) for access in self.body.accesses]
        operations = find_all([values, tests], *_DIVISIONS, *_COMPARISONS, tirx.Max, tirx.Min)
        self._divides = any(isinstance(each, _DIVISIONS) and _is_float(each) for each in operations)
        self._divisors = indices.origins([each.b for each in operations if isinstance(each, _DIVISIONS)])
        self._shifts = indices.origins([each.b for each in find_all(values, tirx.LShift, tirx.RShift)])
        calls = {operator_name(call) for call in find_all(values, tvm.ir.Call)}
        on_floats = [each for each in operations if _is_float(each.a)]
        # Whether a maximum keeps a NaN depends on the order and on the device, so there must be none.
        extremes = any(isinstance(each, tirx.Max | tirx.Min) for each in on_floats)
        self._avoid_nan = extremes and bool(calls & _PARTIAL)
        truncates = any(_is_float(cast.value) and not _is_float(cast) for cast in find_all(values, tirx.Cast))
        # Sums, products and maxima cannot magnify a rounding.
        self.magnifies = bool(calls - {"if_then_else"}) or truncates
        self.magnifies |= any(not isinstance(each, tirx.Max | tirx.Min) for each in on_floats)

    def draw(self, case: Case) -> list[Any]:
        """An array for each parameter, and None for an output."""
        random = np.random.default_rng(case.seed)
        return [
            None
            if parameter.use is Use.OUTPUT
            else self._values(parameter, variable, case, random).astype(parameter.numpy)
            for parameter, variable in self._pairs
        ]

    def _values(self, parameter: Parameter, variable: Any, case: Case, random: Any) -> Any:
        size = parameter.elements
        if parameter.is_float:
            return self._floats(parameter, case, random)
        if parameter.dtype == "bool":
            # Along a long axis, `any` and `all` need few of one value to come out both ways.
            rare = 1 / (1 + self.body.longest_reduction)
            return random.random(size) < (0.5 if case is SIGNED else rare if case is EXACT else 1 - rare)
        if variable in self._index_bounds:
            least, most = self._index_bounds[variable]
            least = max(least, min(most, variable in self._divisors))
            count = most - least + 1
            # Two stores to one place would race. A function that calls that axis spatial rules them out.
            if variable in self._scattering and size <= count:
                return least + random.choice(count, size, replace=False)
        elif variable in self._divisors or variable in self._shifts:
            least, most = 1, 7
        else:
            most = 3 if case is EXACT else 100
            least = 0 if case is POSITIVE or "uint" in parameter.dtype else -most
        return random.integers(least, most, size, endpoint=True)

    def _floats(self, parameter: Parameter, case: Case, random: Any) -> Any:
        size, narrow = parameter.elements, parameter.numpy.itemsize == 2
        if case is EXACT:
            # Sums of 16-bit numbers must stay small. Zeros help, where they make no NaN.
            least = 1 if self._divides or self._avoid_nan or parameter.use is Use.SCALAR else 0
            sizes = random.integers(least, 1 if narrow and not least else 2, size, endpoint=True)
            return sizes if self._avoid_nan else sizes * random.choice([-1, 1], size)
        if case is POSITIVE or self._avoid_nan:
            return random.uniform(0.125, 1, size)
        return random.uniform(-1, 1, size)
