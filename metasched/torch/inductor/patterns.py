"""The fusions. Each pattern proposes calls, which are searched, raced and kept only if they gain.

To add one, write a function like these three and list it in `PATTERNS`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from metasched.torch.fused_op import ACTIVATIONS
from metasched.torch.inductor.calls import (
    CAST,
    RESHAPES,
    Call,
    aten,
    example_of,
    is_symbolic,
    sizes,
    step_that_adds,
    value,
)
from metasched.workload.fusions import GATES

# Takes the graph's plain products, and for each input the one that follows it in memory.
Pattern = Callable[[Sequence[Call], Mapping[Node, Node]], Iterator[Call]]

_KEEP_VALUES = (*RESHAPES, CAST, aten.clone.default)
# With no clamp and no comparison among these, a function that agrees on the probes agrees everywhere.
_ARITHMETIC = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar),
    *(aten.neg.default, aten.reciprocal.default, aten.pow.Tensor_Scalar, aten.exp.default, aten.erf.default),
    *(aten.tanh.default, aten.sigmoid.default, aten.relu.default, aten.gelu.default, aten.silu.default),
)
_PROBES = (0.0, 1.0, *(sign * 1.7**power for power in range(-20, 120) for sign in (1, -1)))
_REDUCTIONS = (aten.var_mean, aten.mean, aten.sum, aten.amax)
_MOST_STEPS = 4


def epilogues(products: Sequence[Call], successors: Mapping[Node, Node]) -> Iterator[Call]:
    """Bias, scale, activation, gate and residual sum after a product: each longer chain of them in turn."""
    for product in (each for each in products if not each.addend):
        call, dtype = replace(product, unfused=(product,)), value(product.a).dtype
        proposed = product.steps
        while len(call.steps) <= _MOST_STEPS and (longer := _with_function(call) or _with_operand(call)):
            call, (last,) = longer, longer.results
            example = example_of(last)
            storable = example is not None and example.dtype == dtype and example.is_contiguous()
            if storable and call.steps != proposed:
                proposed = call.steps
                yield replace(call, saves_a_pass=not _feeds_a_kernel_of_inductor(last))


def _with_function(call: Call) -> Call | None:
    """The chain, followed by the longest run of nodes that is one known function of its result alone.

    By now an activation has become a handful of operators, which differ between releases of PyTorch, and
    models spell out their own. So a run is recognised by its values, and not by its operators.
    """
    (start,), dtype = call.results, value(call.a).dtype
    values = {start: torch.tensor(_PROBES, dtype=torch.float64, device="cpu")}
    found, shape = None, call.shape
    waiting = set(start.users)
    while ready := [each for each in waiting if values.keys() >= set(each.all_input_nodes) - _sizes_of(each)]:
        node = min(ready)  # nodes compare by their order in the graph
        if node.target not in _KEEP_VALUES + _ARITHMETIC or value(node) is None:
            break
        if value(node).dtype not in (dtype, torch.promote_types(dtype, torch.float32)):
            break  # a cast that rounds, or one that widens past the kernel's sums
        if len({sizes(value(each).shape) for each in node.all_input_nodes if each in values}) > 1:
            break  # it broadcasts one view against another
        if node.target in _KEEP_VALUES:
            values[node] = values[node.args[0]]
            shape = node.args[1] if node.target in RESHAPES else shape
        else:
            values[node] = node.target(*map_arg(node.args, values.__getitem__), **node.kwargs)
        waiting.remove(node)
        # With nothing else waiting, this node is the only way out of the run.
        if not waiting and (steps := _recognise(values[start], values[node])) is not None:
            nodes = (*call.nodes, *list(values)[1:])
            found = replace(call, steps=call.steps + steps, nodes=nodes, results=(node,), shape=shape)
        waiting |= node.users.keys()
    return found


def _sizes_of(node: Node) -> set[Node]:
    """The inputs of a reshape that are symbolic sizes."""
    return set(node.all_input_nodes[1:]) if node.target in RESHAPES else set()


def _recognise(x: Any, y: Any) -> tuple[str, ...] | None:
    if torch.equal(x, y):
        return ()
    for name, function in ACTIVATIONS.items():
        if torch.allclose(y, function(x), rtol=1e-6, atol=1e-7):
            return (name,)
    alpha, beta = (float(f"{each:.12g}") for each in (float(y[1] - y[0]), float(y[0])))
    linear = torch.allclose(y, x * alpha + beta, rtol=1e-9, atol=1e-9 * abs(beta))
    return (f"scale({alpha!r},{beta!r})",) if linear else None


def _with_operand(call: Call) -> Call | None:
    """The chain, followed by a sum or a product with another tensor."""
    (last,) = call.results
    node = next(iter(last.users)) if len(last.users) == 1 else None
    if node is None or node.target not in (aten.add.Tensor, aten.mul.Tensor) or node.kwargs:
        return None
    others = [each for each in node.args if each is not last]
    step = step_that_adds(others[0], last, call.nodes[0]) if len(others) == 1 else None
    if step and node.target is aten.mul.Tensor:
        step = "mul" if step == "add" else None
    if step is None:
        return None
    return replace(
        call,
        steps=(*call.steps, step),
        operands=(*call.operands, others[0]),
        nodes=(*call.nodes, node),
        results=(node,),
    )


def readers(node: Node) -> Iterator[Node]:
    """The nodes that read its memory, directly or through views."""
    for user in node.users:
        is_view = getattr(user.target, "is_view", False) or user.target in RESHAPES
        splits = getattr(user.target, "__name__", "") == "getitem"
        if (is_view or splits) and user.target is not aten.as_strided.default:
            yield from readers(user)
        else:
            yield user


def _feeds_a_kernel_of_inductor(node: Node) -> bool:
    """Then Inductor does the steps inside that kernel, as it does a residual sum inside the next norm."""
    return any(
        each.target is CAST
        or torch.Tag.pointwise in getattr(each.target, "tags", ())
        or getattr(each.target, "overloadpacket", None) in _REDUCTIONS
        for each in readers(node)
    )


def reshaped(node: Node) -> list[Node]:
    """The node, and those of which it is a reshape."""
    return [node, *(reshaped(node.args[0]) if node.target in RESHAPES else ())]


def gates(products: Sequence[Call], successors: Mapping[Node, Node]) -> Iterator[Call]:
    """`activation(x @ gate) * (x @ up)` as one product, with any steps that follow."""
    bare = {each.nodes[0]: each for each in products if not each.steps and not each.addend}

    def factors(product: Call) -> tuple[Any, ...]:
        a, b = value(product.a), value(product.weights[0])
        return reshaped(product.a)[-1], sizes(a.shape), sizes(b.shape), sizes(b.stride())

    for chain in epilogues(list(bare.values()), successors):
        if chain.steps[1:2] != ("mul",) or chain.steps[0] not in GATES:
            continue
        path = reshaped(chain.operands[0])
        if (
            (up := bare.get(path[-1]))
            and factors(up) == factors(chain)
            and all(len(each.users) == 1 for each in path)
        ):
            yield replace(
                chain,
                steps=chain.steps[2:],
                operands=chain.operands[1:],
                nodes=(*chain.nodes, *path),
                unfused=(*chain.unfused, up),
                gate=chain.steps[0],
                up=up.weights[0],
            )


def shared_inputs(products: Sequence[Call], successors: Mapping[Node, Node]) -> Iterator[Call]:
    """Products of one input with weights that lie in a row, such as Q, K and V, as one wider product."""
    groups: dict[tuple[Any, ...], dict[Node, Call]] = defaultdict(dict)
    for product in products:
        (b,), source = product.weights, reshaped(product.a)[-1]  # each layer flattens the input for itself
        if b.target is not aten.permute.default or list(b.args[1]) != [1, 0] or product.addend:
            continue
        # The results become slices of one tensor, which a caller or `as_strided` would notice.
        seen = any(
            each.op == "output" or each.target is aten.as_strided.default
            for each in readers(product.nodes[0])
        )
        if product.steps in ((), ("bias",)) and not seen and not any(map(is_symbolic, value(b).shape)):
            groups[source, sizes(value(product.a).shape), product.steps].setdefault(b.args[0], product)
    for by_weight in groups.values():
        following = {
            weight: after
            for weight, product in by_weight.items()
            if (after := successors.get(weight)) in by_weight
            and [successors.get(each) for each in product.operands] == list(by_weight[after].operands)
        }
        for first in [each for each in following if each not in following.values()]:
            weights = [first]
            while weights[-1] in following:
                weights.append(following[weights[-1]])
            parts = tuple(by_weight[each] for each in weights)
            nodes = tuple(each.nodes[0] for each in parts)
            earliest = min(parts, key=lambda each: each.nodes[0])
            biases = tuple(bias for each in parts for bias in each.operands)
            yield Call(earliest.a, tuple(weights), earliest.steps, biases, nodes, nodes, unfused=parts)


PATTERNS: tuple[Pattern, ...] = (epilogues, gates, shared_inputs)
