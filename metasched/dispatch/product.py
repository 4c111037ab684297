"""The product of plain arrays or tensors, by the fastest implementation that has been measured for it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from metasched.database.store import Database, Location
from metasched.dispatch.fallback import deliver, library_call
from metasched.dispatch.operands import check_operands
from metasched.dispatch.recording import note_call, recordings
from metasched.dispatch.selection import _silenced, tuned_kernel
from metasched.dispatch.views import Product
from metasched.runtime.arrays import Arrays, arrays_like
from metasched.runtime.kernel import Kernel
from metasched.runtime.shortcut import Shortcut, shortcut
from metasched.runtime.vendor_calls import default_calls
from metasched.workload import known_dtype

# Equal for two calls that differ only in their addresses.
Key = tuple[Any, ...]

_MAX_ROUTES = 1 << 16


@dataclass(frozen=True, slots=True)
class Route:
    """What served a call."""

    run: Shortcut
    races: int  # how many this process had added by then
    is_kernel: bool = False  # and not the arrays' library
    unwarned: bool = False  # a miss that `quiet` kept from warning


_routes: dict[Key, Route] = {}


def known_route(key: Key) -> Route | None:
    """What served the last call of this kind, unless the next must go through the checks again."""
    route = _routes.get(key)
    if route is None or recordings or route.races != Database.all_races_added:
        return None
    return None if route.unwarned and not _silenced.get() else route


def checked_product(
    a: Any,
    b: Any,
    bias: Any,
    out: Any,
    accumulate: bool,
    db: Database | Location,
    autotune: bool,
    key: Key | None,
    precision: str | None = None,
    library: Shortcut | None = None,
) -> Any:
    """Remembers under `key` what it ran, or `library` if given and no kernel ran.

    `precision` is what float32 inputs may be rounded to.
    """
    shape, races = check_operands(a, b, bias, out, accumulate), Database.all_races_added
    arrays, kernel, unwarned = arrays_like(a), None, False
    # No CPU kernel of ours rounds its inputs, so a program that allows it is left to its library.
    if _tunable(a, b) and (precision is None or arrays.gpu is not None):
        product = Product.of(arrays, a, b, bias is not None, out, accumulate, precision)
        note_call(product.workload)
        device = "cpu" if arrays.gpu is None else f"cuda:{arrays.gpu}"
        kernel = tuned_kernel(product.workload, device, db, autotune)
        unwarned = kernel is None and _silenced.get()
    if kernel is None or _is_default_call(kernel):
        call = library_call(a, b, bias)
        _remember(key, Route(library or call, races, unwarned=unwarned))
        return deliver(call(a, b, bias), out, accumulate)

    if key and shape and (run := _shortcut_for(kernel, product, arrays, a, b, bias, shape)):
        _remember(key, Route(run, races, is_kernel=True))
    c = kernel(product.a, product.b, out=product.c, **({} if bias is None else {"bias": bias}))
    if product.c is not None:
        return out
    # Autograd limits what may be done in place to a view, and `detach` gives a tensor that is none.
    c = c.reshape(shape)[()] if isinstance(c, np.ndarray) else c.reshape(shape).detach()
    return deliver(c, out, accumulate)


def _remember(key: Key | None, route: Route) -> None:
    if key is not None:
        if len(_routes) >= _MAX_ROUTES:
            _routes.clear()
        _routes[key] = route


def _tunable(a: Any, b: Any) -> bool:
    return bool(known_dtype(a.dtype)) and 0 not in (*a.shape, *b.shape) and getattr(a.dtype, "isnative", True)


def _is_default_call(kernel: Kernel) -> bool:
    """Whether the race was won by what the arrays' library does anyway. For int8 and fp8 it does less."""
    dtype = kernel.workload.in_type
    if kernel.source is not None or not dtype.is_float or dtype.scaled:
        return False
    return any(call.name == kernel.name for call in default_calls(kernel.workload, kernel.target))


def _shortcut_for(
    kernel: Kernel, product: Product, arrays: Arrays, a: Any, b: Any, bias: Any, shape: tuple[int, ...]
) -> Shortcut | None:
    views = {"a": product.a, "b": product.b, **({} if bias is None else {"bias": bias})}
    viewed = all(arrays.address(x) == arrays.address(view) for x, view in ((a, product.a), (b, product.b)))
    if not viewed or product.workload.in_type.scaled or not kernel.takes_in_place(views):
        return None
    return shortcut(kernel, product.workload, arrays, shape)
