"""The product of plain arrays or tensors, by the fastest implementation that has been measured for it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from metasched.dispatch.counting import Tally, tally_for
from metasched.dispatch.fallback import deliver, library_call
from metasched.dispatch.operands import check_operands
from metasched.dispatch.recording import note_call, recordings
from metasched.dispatch.selection import choose, remember, silenced
from metasched.dispatch.shortcut import Shortcut, shortcut
from metasched.dispatch.views import Product
from metasched.runtime.arrays import Arrays, arrays_like
from metasched.runtime.kernel import Kernel
from metasched.runtime.source import change_listeners
from metasched.sources.opening import Db
from metasched.workload import known_dtype

# Equal for two calls that differ only in their addresses.
Key = tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Route:
    """What served a call."""

    run: Shortcut
    tally: Tally
    is_kernel: bool = False  # and not the arrays' library
    unwarned: bool = False  # a miss that `quiet` kept from warning


# Replaced, and not emptied, so that a call under way cannot add a route that is out of date.
_routes: dict[Key, Route] = {}


def _forget_routes() -> None:
    global _routes
    _routes = {}


change_listeners.append(_forget_routes)


def known_route(key: Key) -> Route | None:
    """What served the last call of this kind, unless the next must go through the checks again."""
    route = _routes.get(key)
    if route is None or recordings or (route.unwarned and not silenced.get()):
        return None
    return route


def checked_product(
    a: Any,
    b: Any,
    bias: Any,
    out: Any,
    accumulate: bool,
    db: Db,
    autotune: bool,
    key: Key | None,
    precision: str | None = None,
    library: Shortcut | None = None,
) -> Any:
    """Remembers under `key` what it ran, or `library` if given and no kernel ran.

    `precision` is what float32 inputs may be rounded to.
    """
    shape, routes = check_operands(a, b, bias, out, accumulate), _routes
    arrays, kernel, tally, unwarned = arrays_like(a), None, Tally(), False
    # No CPU kernel of ours rounds its inputs, so a program that allows it is left to its library.
    if _tunable(a, b) and (precision is None or arrays.gpu is not None):
        product = Product.of(arrays, a, b, bias is not None, out, accumulate, precision)
        note_call(product.workload)
        device = "cpu" if arrays.gpu is None else f"cuda:{arrays.gpu}"
        choice = choose(product.workload, device, db, autotune, not isinstance(a, np.ndarray))
        kernel, tally = choice.kernel, tally_for(product.workload, device, choice)
        unwarned = not choice.tuned and silenced.get()
    tally.calls += 1
    if kernel is None:
        call = library_call(a, b, bias)
        if key:
            remember(routes, key, Route(library or call, tally, unwarned=unwarned))
        return deliver(call(a, b, bias), out, accumulate)

    if key and shape and (run := _shortcut_for(kernel, product, arrays, a, b, bias, shape)):
        remember(routes, key, Route(run, tally, is_kernel=True))
    c = kernel(product.a, product.b, out=product.c, **({} if bias is None else {"bias": bias}))
    if product.c is not None:
        return out
    # Autograd limits what may be done in place to a view, and `detach` gives a tensor that is none.
    c = c.reshape(shape)[()] if isinstance(c, np.ndarray) else c.reshape(shape).detach()
    return deliver(c, out, accumulate)


def _tunable(a: Any, b: Any) -> bool:
    return bool(known_dtype(a.dtype)) and 0 not in (*a.shape, *b.shape) and getattr(a.dtype, "isnative", True)


def _shortcut_for(
    kernel: Kernel, product: Product, arrays: Arrays, a: Any, b: Any, bias: Any, shape: tuple[int, ...]
) -> Shortcut | None:
    views = {"a": product.a, "b": product.b, **({} if bias is None else {"bias": bias})}
    viewed = all(arrays.address(x) == arrays.address(view) for x, view in ((a, product.a), (b, product.b)))
    if not viewed or product.workload.in_type.scaled:
        return None
    run = shortcut(kernel, product.workload, arrays, shape)
    if run is None or kernel.takes_in_place(views):
        return run
    # The kernel may be one for an A without gaps between its rows.
    dense = np.ascontiguousarray if isinstance(a, np.ndarray) else type(a).contiguous
    if product.workload.transposed("a") or not kernel.takes_in_place(views | {"a": dense(product.a)}):
        return None
    return lambda a, b, bias: run(dense(a), b, bias)
