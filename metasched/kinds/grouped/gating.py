"""An expert's gate, as one formula for the kernels and the baselines. The reference has its own."""

from typing import Any

from metasched.workload.epilogue import OPS
from metasched.workload.experts import CLAMPED, Gate


def gated(gate: Gate, functions: Any, g: Any, up: Any) -> Any:
    """`functions` is an epilogue's `Math`, with `at_most(x, limit)` as well."""
    if gate.name != CLAMPED:
        return OPS[gate.name].formula(functions, g) * up
    g = functions.at_most(g, gate.limit)
    negated_up = functions.at_most(-functions.at_most(up, gate.limit), gate.limit)
    return g * functions.sigmoid(g * gate.alpha) * (gate.offset - negated_up)
