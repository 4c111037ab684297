"""The values that an integer input may hold, if the function indexes with it."""

import bisect
from contextlib import ExitStack
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from metasched.kinds.function.accesses import Access, Body, find_all

Bounds = dict[Any, tuple[int, int]]  # by parameter: its least and its greatest value


def is_integer(variable: Any) -> bool:
    return "int" in _dtype(variable)


def _dtype(variable: Any) -> str:
    return str(variable.ty.dtype if isinstance(variable.ty, tvm.ir.PrimType) else variable.dtype)


class Indices:
    """Follows integer parameters through temporaries into subscripts."""

    def __init__(self, function: Any, body: Body) -> None:
        self._body, self._parameters = body, list(function.params)
        self._origins: dict[Any, set[Any]] = {each: {each} for each in function.params if is_integer(each)}
        for access in body.accesses:
            if access.is_store and is_integer(access.buffer):
                self._origins.setdefault(access.buffer, set()).update(self.origins(access.value))
        self._dependent = [access for access in body.accesses if self.origins(list(access.indices))]

    def origins(self, expression: Any) -> set[Any]:
        """The integer parameters on which it depends."""
        return {found for each in find_all(expression, tvm.ir.Var) for found in self._origins.get(each, ())}

    def scattering(self) -> set[Any]:
        """The parameters that say where to store."""
        return self.origins([list(access.indices) for access in self._dependent if access.is_store])

    def safe_bounds(self) -> Bounds:
        """As wide as can be proved to keep every subscript in range; if nothing can be, 0 and 1."""
        used = self.origins([list(access.indices) for access in self._dependent])
        inputs = [parameter for parameter in self._parameters if parameter in used]
        # Past the end too, for a function that clips or wraps its indices.
        reach = 2 * max((int(n) for access in self._dependent for n in access.buffer.shape), default=0)
        for first in (0, 1):
            bounds = dict.fromkeys(inputs, (first, first))
            if self._in_range(bounds):
                for parameter in inputs:
                    bounds[parameter] = self._widest(bounds, parameter, reach)
                return bounds
        return dict.fromkeys(inputs, (0, 1))

    def required_bounds(self) -> Bounds:
        """Of the parameters that are subscripts as they stand, whatever the other inputs hold."""
        bounds: Bounds = {}
        for access in self._dependent:
            for index, extent in zip(access.indices, access.buffer.shape, strict=True):
                parameter = None if access.conditions else self._whole_parameter(index)
                if parameter is not None:
                    bounds[parameter] = 0, min(int(extent) - 1, bounds.get(parameter, (0, int(extent)))[1])
        return bounds

    def _whole_parameter(self, index: Any) -> Any:
        """The parameter, if the subscript takes the value of each of its elements in turn."""
        while isinstance(index, tirx.Cast):
            index = index.value
        is_load = isinstance(index, tvm.ir.TensorLoad)
        variable = index.source if is_load else index
        if not any(variable.same_as(each) and is_integer(each) for each in self._parameters):
            return None
        if any(access.is_store for access in self._body.of(variable)):
            return None
        return variable if not is_load or self._body.visits_all(variable, index.indices) else None

    def _widest(self, bounds: Bounds, parameter: Any, reach: int) -> tuple[int, int]:
        first, dtype = bounds[parameter][0], _dtype(parameter)
        lasts = range(first, min(reach, 2 ** (tvm.DataType(dtype).bits - ("uint" not in dtype)) - 1) + 1)
        safe = bisect.bisect(
            lasts, False, key=lambda last: not self._in_range({**bounds, parameter: (first, last)})
        )
        return first, lasts[safe - 1]

    def _in_range(self, bounds: Bounds) -> bool:
        held = dict(bounds)
        for access in self._body.accesses:
            if any(access is each for each in self._dependent):
                for index, extent in zip(access.indices, access.buffer.shape, strict=True):
                    least, most = self._bound(index, access, held) if self.origins(index) else (0, 0)
                    if least < 0 or most >= int(extent):
                        return False
            if access.is_store and is_integer(access.buffer):
                least, most = self._bound(access.value, access, held)
                before = held.get(access.buffer, (least, most))
                held[access.buffer] = min(least, before[0]), max(most, before[1])
        return True

    def _bound(self, expression: Any, access: Access, held: Bounds) -> tuple[int, int]:
        analyzer, elements = tvm.sym.Analyzer(), list[tuple[Any, Any]]()
        for variable in access.loops:
            steps = self._body.loops[variable]
            analyzer.update(variable, tvm.sym.ConstIntBound(steps.start, steps.stop - 1), override=True)
        for variable, limits in held.items():
            if isinstance(variable.ty, tvm.ir.PrimType):
                analyzer.update(variable, tvm.sym.ConstIntBound(*limits), override=True)

        def as_variable(load: Any) -> Any:
            # A sum into its own buffer grows at every step, so what that held before is no bound on it.
            if load.source not in held or (expression is access.value and load.source.same_as(access.buffer)):
                return load
            for known, variable in elements:
                if tvm_ffi.structural_equal(known, load):
                    return variable
            elements.append((load, tirx.Var("element", load.ty)))
            analyzer.update(elements[-1][1], tvm.sym.ConstIntBound(*held[load.source]), override=True)
            return elements[-1][1]

        value, *conditions = tvm_ffi.structural_map(
            [expression, *access.conditions], (tvm.ir.TensorLoad, as_variable)
        )
        with ExitStack() as known_to_hold:
            for condition in conditions:
                known_to_hold.enter_context(analyzer.constraint_scope(condition))
            bound = analyzer.const_int_bound(analyzer.simplify(value))
        return int(bound.min_value), int(bound.max_value)
