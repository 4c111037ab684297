"""What `gate=` and `norm=` ask of a matmul, the operands that they give it, and its unfused products."""

from dataclasses import replace
from typing import Any

from metasched.errors import InputError
from metasched.workload.epilogue import parse_steps
from metasched.workload.operand import Operand

GATES = ("silu", "gelu", "gelu_tanh", "relu")
# An epsilon must stay a normal number in float32.
_LEAST_EPSILON = 1e-30


def checked_fusions(product: Any) -> tuple[str | None, float | None]:
    """A `Matmul`'s `gate` and `norm` in their canonical spelling."""
    gate = None if product.gate in (None, "") else _activation(product.gate)
    norm = None if product.norm in (None, "") else _epsilon(product.norm)
    for name in (name for name, value in (("gate", gate), ("norm", norm)) if value):
        if product.layout != "nt" or product.batch > 1:
            raise InputError(f"a {name} needs batch 1 and layout nt, where B is [N,K]")
        if not product.in_type.is_float:
            raise InputError(f"a {name} needs floating-point inputs, not {product.dtype}")
        if product.invariant:
            raise InputError(f"no invariant kernel has a {name}; leave out one of the two")
    if norm and (product.in_type.scaled or product.scaling != "tensor"):
        raise InputError("a norm cannot be fused with fp8 activations")
    if gate and product.scaling != "tensor" and not product.in_type.scaled:
        raise InputError("a gate cannot be fused with activations that are rounded to fp8 on the way in")
    if gate and product.in_type.scaled and product.scaling != "block":
        raise InputError(f"a gate on fp8 inputs needs scaling block, not {product.scaling}")
    if gate:
        parse_steps((gate, "mul", *product.epilogue))  # these count towards an epilogue's limits
    return gate, norm


def _activation(text: Any) -> str:
    try:
        (step,) = parse_steps(text)
        if step.op.name in GATES:
            return step.op.name
    except (InputError, ValueError):
        pass
    raise InputError(f"unknown gate {text!r}; use one of {', '.join(GATES)}")


def _epsilon(value: Any) -> float:
    try:
        if not isinstance(value, bool) and _LEAST_EPSILON <= float(value) < 1:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise InputError(f"norm is the RMSNorm's epsilon, a small positive number such as 1e-5; not {value!r}")


def fusion_operands(product: Any, plain: dict[str, Operand]) -> dict[str, Operand]:
    """`up` is stored and scaled just as B is."""
    twins = {"b": "up", "scale_b": "scale_up"} if product.gate else {}
    found = {
        twin: replace(plain[name], name=twin, passed_by="keyword")
        for name, twin in twins.items()
        if name in plain
    }
    if product.norm:
        found["norm"] = Operand.dense("norm", product.in_type, (product.k,), passed_by="keyword")
    return found


def unfused_products(product: Any) -> tuple[Any, Any]:
    """What a library computes after the norm: `up`'s product if any, and B's, whose first `mul` is that."""
    plain = replace(product, gate=None, norm=None, **{"lda": None} if product.norm else {})
    if not product.gate:
        return None, plain
    up = replace(plain, epilogue=(), accumulate=False, ldc=None)
    return up, replace(plain, epilogue=(product.gate, "mul", *product.epilogue))
