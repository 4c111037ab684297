"""`metasched.matmul`. Only plain arrays and tensors reach a kernel; all else goes to its own library."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from metasched.dispatch.fallback import deliver, numpy_product
from metasched.dispatch.invariant import invariant_product
from metasched.dispatch.operands import as_array, is_tensor
from metasched.dispatch.product import checked_product, known_route
from metasched.runtime.arrays import OperandError
from metasched.sources.opening import Db


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    out: Any = None,
    accumulate: bool = False,
    db: Db = None,
    autotune: bool = False,
    invariant: bool = False,
) -> Any:
    """`numpy.matmul` for NumPy arrays, and `torch.matmul` for tensors, of one dtype and device.

    int8 gives int32, and fp8 gives bfloat16. `bias` is added to every row, and `accumulate` adds the result
    to `out`. A workload that `db` does not hold is tuned with `autotune`; otherwise it goes to the array's
    own library, with one warning that names the command to tune it.

    With `invariant`, a row's bits depend neither on M nor on the other rows. No library promises that, so
    an untuned workload raises `NotTunedError`.
    """
    if accumulate and out is None:
        raise OperandError("accumulate adds to out=; pass that")
    torch = sys.modules.get("torch")
    if invariant:
        product = (
            torch.compiler.disable(invariant_product)
            if torch and torch.compiler.is_dynamo_compiling()
            else invariant_product
        )
        return product(a, b, bias, out, accumulate, db, autotune)
    if torch is not None:
        if torch.compiler.is_dynamo_compiling():
            from metasched.dispatch.torch_routing import compiled_matmul

            if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
                return compiled_matmul(a, b, bias, out, accumulate, db, autotune)
            return torch.compiler.disable(_any_product)(a, b, bias, out, accumulate, db, autotune)
        if type(a) is not ndarray and isinstance(a, torch.Tensor):
            return _tensor_matmul()(a, b, bias, out, accumulate, db, autotune)
    if type(a) is type(b) is ndarray and out is None and (bias is None or type(bias) is ndarray):
        of_bias = None if bias is None else (bias.shape, bias.strides, bias.dtype)
        key = a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype, of_bias, db, autotune
        if (route := known_route(key)) and (c := route.run(a, b, bias)) is not None:
            route.tally.calls += 1
            return c
        return checked_product(a, b, bias, None, False, db, autotune, key)
    return _any_product(a, b, bias, out, accumulate, db, autotune)


@functools.cache
def _tensor_matmul() -> Callable[..., Any]:
    """PyTorch is optional, and an import statement would cost every call a microsecond."""
    from metasched.dispatch.torch_product import is_direct, plain_product

    def tensor_matmul(a: Any, b: Any, bias: Any, out: Any, accumulate: bool, db: Db, autotune: bool) -> Any:
        if out is None and is_direct(a, b, bias):
            return plain_product(a, b, bias, db, autotune, False)
        return _routed_matmul()(a, b, bias, out, accumulate, db, autotune)

    return tensor_matmul


@functools.cache
def _routed_matmul() -> Callable[..., Any]:
    """Registering the operator takes a tenth of a second, which plain inference need not pay."""
    from metasched.dispatch.torch_routing import routed_matmul

    return routed_matmul


def _any_product(a: Any, b: Any, bias: Any, out: Any, accumulate: bool, db: Db, autotune: bool) -> Any:
    a, b, bias, written = operands = [as_array(each) for each in (a, b, bias, out)]
    if a is None or b is None:
        raise OperandError("a and b must be arrays or tensors, not None")
    if any(map(is_tensor, operands)):
        return _tensor_matmul()(a, b, bias, written, accumulate, db, autotune)
    if all(each is None or type(each) is ndarray for each in operands):
        result = checked_product(a, b, bias, written, accumulate, db, autotune, None)
        return out if isinstance(out, ndarray) else result
    if out is not None and bias is None and not accumulate and getattr(a, "itemsize", None) != 1:
        return np.matmul(a, b, out=out)
    return deliver(numpy_product(a, b, bias), out, accumulate)


def _for_torchscript() -> Any:
    from metasched.dispatch.torch_op import scriptable_matmul

    return scriptable_matmul


matmul.__prepare_scriptable__ = _for_torchscript  # type: ignore[attr-defined]
