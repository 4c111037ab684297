"""Races a fusion against its unfused calls, on random tensors of the graph's sizes."""

from collections.abc import Sequence
from typing import Any

import torch

from metasched.torch.fused_op import ACTIVATIONS, apply_step, fused
from metasched.torch.inductor.calls import Call, example_of
from metasched.torch.timing import compare, device_timer
from metasched.workload.epilogue import parse_steps

# A race goes through copies of the weights, so that it finds them as cold as a model does.
_ROTATED_BYTES, _MOST_COPIES = 128 << 20, 16
_RACE_SECONDS = 0.1


def saving(call: Call, by_kernel: Sequence[bool], db: str | None) -> float:
    """The seconds that a fusion saves over its unfused calls, each by our kernel or by PyTorch."""
    generator = torch.Generator(call.device)

    def random(like: Any) -> Any:
        span = 1 + sum((size - 1) * step for size, step in zip(like.shape, like.stride(), strict=True))
        memory = torch.randn(span, dtype=like.dtype, device=call.device, generator=generator)
        return memory.as_strided(like.shape, like.stride())

    def tensors(nodes: Sequence[Any]) -> list[Any]:
        found = [random(example_of(each)) for each in nodes]
        return list(torch.cat(found).split([len(each) for each in found])) if call.linear and found else found

    a, operands = random(example_of(call.a)), tensors(call.operands)
    norm, epsilon = (random(example_of(call.norm.weight)), call.norm.epsilon) if call.norm else (None, 0.0)
    factors = [*call.weights, *filter(None, [call.up])]
    size = sum(example_of(each).nbytes for each in factors)
    copies = [tensors(factors) for _ in range(min(1 + _ROTATED_BYTES // size, _MOST_COPIES))]
    other = torch.zeros(1, device=call.device)

    def together() -> None:
        for weights in copies:
            other.neg_()  # in a model, someone else's kernel comes first
            own, up = (weights[:1], weights[1]) if call.gate else (weights, None)
            fused(
                a,
                own,
                call.linear,
                call.epilogue,
                operands,
                db,
                None,
                call.gate,
                up,
                norm,
                epsilon,
                call.constant,
            )

    def apart() -> None:
        for weights in copies:
            other.neg_()
            x = a if norm is None else a * norm  # Inductor's norm takes at least as long as this
            results = []
            for place, (part, weight) in enumerate(zip(call.unfused, weights, strict=True)):
                its_own = operands[place : place + len(part.operands)]
                b = weight.t() if call.linear else weight
                if by_kernel[place]:
                    results.append(
                        fused(x, [b], False, part.epilogue, its_own, db, None, constant=call.constant)
                    )
                else:
                    results.append(_as_in_graph(part, x, b, its_own))
            if call.gate:  # and its kernel for a gate as long as this
                torch.mul(*results)
            elif call.saves_a_pass:
                _one_pass(call.steps[len(part.steps) :], results[0], operands[len(its_own) :])

    with torch.autocast(call.device.type, enabled=False):
        timers = device_timer(apart, call.device), device_timer(together, call.device)
        return compare(*timers, _RACE_SECONDS).saved / len(copies)


def _as_in_graph(product: Call, a: Any, b: Any, operands: Sequence[Any]) -> Any:
    if operands:
        return product.nodes[0].target(operands[0], a, b, **product.nodes[0].kwargs)
    return torch.matmul(a, b)


def _one_pass(names: Sequence[str], c: Any, operands: Sequence[Any]) -> None:
    """Inductor does all the steps in one kernel, which takes at least as long as the dearest of them."""
    steps = parse_steps(names)
    step = next((each for each in steps if each.op.name in ACTIVATIONS), steps[0])
    apply_step(step, c, operands[0] if step.operand else None)
