"""`metasched.matmul(invariant=True)`. No library can stand in, so what no kernel takes is refused."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from metasched.dispatch.counting import tally_for
from metasched.dispatch.fallback import deliver
from metasched.dispatch.operands import as_array, check_operands
from metasched.dispatch.recording import note_call
from metasched.dispatch.selection import choose, quiet, tune_command
from metasched.dispatch.views import Product
from metasched.errors import NotTunedError
from metasched.runtime.arrays import OperandError, arrays_like, check_readable
from metasched.sources.opening import Db


def invariant_product(a: Any, b: Any, bias: Any, out: Any, accumulate: bool, db: Db, autotune: bool) -> Any:
    a, b, bias, out = map(as_array, (a, b, bias, out))
    arrays, on_tensors = arrays_like(a), not isinstance(a, np.ndarray)
    shape = check_operands(a, b, bias, out, accumulate)
    for name, operand in {"a": a, "b": b, "bias": bias}.items():
        if operand is not None:
            check_readable(name, operand)
            if on_tensors and operand.requires_grad and sys.modules["torch"].is_grad_enabled():
                raise OperandError("an invariant product has no gradient; call it under torch.no_grad()")
    if b.ndim > 2:
        raise OperandError("an invariant product takes rows times one matrix, and b has a batch")
    rows = a.reshape(-1, a.shape[-1])
    if 0 in shape:
        return deliver(a @ b, out, accumulate)
    # How A lies must not choose another family of kernels.
    product = Product.of(
        arrays, rows.contiguous() if on_tensors else np.ascontiguousarray(rows), b, bias is not None
    )
    workload, device = (
        replace(product.workload, invariant=True),
        "cpu" if arrays.gpu is None else f"cuda:{arrays.gpu}",
    )
    note_call(workload)
    with quiet():
        choice = choose(workload, device, db, autotune, on_tensors)
    tally_for(workload, device, choice).calls += 1
    if choice.kernel is None:
        raise NotTunedError(
            f"{workload} has no kernel for {device}; run: {tune_command(workload, device, None, None)}"
        )
    c = choice.kernel(product.a, product.b, **({} if bias is None else {"bias": bias}))
    return deliver(c.reshape(shape), out, accumulate)
