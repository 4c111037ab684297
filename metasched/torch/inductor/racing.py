"""Races a fusion against its unfused calls, on random tensors of the graph's sizes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from metasched.torch.fused_op import ACTIVATIONS, apply_step, fused
from metasched.torch.inductor.calls import Call, example_of
from metasched.torch.timing import compare, device_timer
from metasched.workload.epilogue import parse_steps

# A race goes through copies of the weights, so that it finds them as cold as a model does.
_ROTATED_BYTES, _MOST_COPIES = 128 << 20, 16
_RACE_SECONDS = 0.1

Work = Callable[[], object]
Step = Callable[[Any], Any]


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
    norm = random(example_of(call.norm.weight)) if call.norm else None
    factors = [*call.weights, *filter(None, [call.up])]
    size = sum(example_of(each).nbytes for each in factors)
    copies = [tensors(factors) for _ in range(min(1 + _ROTATED_BYTES // size, _MOST_COPIES))]
    other = torch.zeros(1, device=call.device)

    # On the CPU the host's clock times these, so they must have nothing left to look up in the graph.
    together = [_fused_call(call, a, weights, operands, norm, db) for weights in copies]
    apart = [_unfused_calls(call, by_kernel, a, weights, operands, norm, db) for weights in copies]

    def in_turn(works: Sequence[Work]) -> None:
        for work in works:
            other.neg_()  # in a model, someone else's kernel comes first
            work()

    with torch.autocast(call.device.type, enabled=False):
        before, after = (device_timer(partial(in_turn, each), call.device) for each in (apart, together))
        return compare(before, after, _RACE_SECONDS).saved / len(copies)


def _fused_call(
    call: Call, a: Any, weights: list[Any], operands: list[Any], norm: Any, db: str | None
) -> Work:
    own, up = (weights[:1], weights[1]) if call.gate else (weights, None)
    fusion = call.gate, up, norm, call.norm.epsilon if call.norm else 0.0, call.constant
    return partial(fused, a, own, call.linear, call.epilogue, operands, db, None, *fusion)


def _unfused_calls(
    call: Call,
    by_kernel: Sequence[bool],
    a: Any,
    weights: list[Any],
    operands: list[Any],
    norm: Any,
    db: str | None,
) -> Work:
    products = []
    for place, (part, weight) in enumerate(zip(call.unfused, weights, strict=True)):
        its_own = operands[place : place + len(part.operands)]
        b = weight.t() if call.linear else weight
        products.append(
            _by_kernel(part, b, its_own, db, call.constant)
            if by_kernel[place]
            else _as_in_graph(part, b, its_own)
        )
    last: Callable[..., Any] | None = None
    if call.gate:  # Inductor's kernel for a gate takes at least as long as this
        last = torch.mul
    elif call.saves_a_pass:
        last = _one_pass(call.steps[len(part.steps) :], operands[len(its_own) :])

    def work() -> None:
        x = a if norm is None else a * norm  # and its norm as long as this
        results = [product(x) for product in products]
        if last:
            last(*results)

    return work


def _by_kernel(product: Call, b: Any, operands: list[Any], db: str | None, constant: bool) -> Step:
    epilogue = product.epilogue
    return lambda a: fused(a, [b], False, epilogue, operands, db, None, constant=constant)


def _as_in_graph(product: Call, b: Any, operands: Sequence[Any]) -> Step:
    if not operands:
        return lambda a: torch.matmul(a, b)
    operator, factors = product.nodes[0].target, dict(product.nodes[0].kwargs)
    return lambda a: operator(operands[0], a, b, **factors)


def _one_pass(names: Sequence[str], operands: Sequence[Any]) -> Step:
    """Inductor does all the steps in one kernel, which takes at least as long as the dearest of them."""
    steps = parse_steps(names)
    step = next((each for each in steps if each.op.name in ACTIVATIONS), steps[0])
    return partial(apply_step, step, operand=operands[0] if step.operand else None)
