"""Finds the RMSNorm before a decoding step's products, and the weights that no running kernel can write."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from metasched.torch.inductor.calls import CAST, RESHAPES, Call, Norm, aten, example_of, sizes, value

# With more rows Inductor's norm, which also does the residual sum, costs no more than ours.
_MOST_NORMALISED_ROWS = 64
# With more, a product is too long for the overlap to be worth a search of its own.
_MOST_CHAINED_ROWS = 256
_VIEWS = (*RESHAPES, aten.slice.Tensor, aten.alias.default)


def _rows(call: Call) -> float:
    example = example_of(call.a)
    return len(example) if example is not None and example.ndim == 2 else float("inf")


def with_norms(calls: Iterable[Call]) -> Iterator[Call]:
    """Each call together with the norm before it, if nothing else reads any step of that."""
    for call in (each for each in calls if not each.addend and _rows(each) <= _MOST_NORMALISED_ROWS):
        parts, match = call.unfused or (call,), _Match(value(call.a))
        results = {match.skip(each.a, views=True) for each in parts}
        if len(results) == 1 and (norm := match.norm(*results)) and example_of(call.a).is_contiguous():
            nodes = (*call.nodes, *match.nodes)
            if all(user in nodes for each in match.nodes for user in each.users):
                yield replace(call, norm=norm, nodes=nodes, unfused=parts)


def epsilon_of_graph(graph: Any) -> float | None:
    """If all that it does is an RMSNorm of its first input, with its second as the weights."""
    inputs, result = graph.find_nodes(op="placeholder"), graph.find_nodes(op="output")[0].args[0]
    if value(result) is None:
        return None
    match = _Match(value(result))
    norm = match.norm(match.skip(result))
    whole = set(match.nodes) == {each for each in graph.nodes if each.op not in ("placeholder", "output")}
    return norm.epsilon if norm and whole and [norm.x, norm.weight] == inputs else None


class _Match:
    """Walks back through `weight * (x * rsqrt(mean(x ** 2) + epsilon))`, and collects its nodes."""

    def __init__(self, result: Any) -> None:
        self.result, self.nodes = result, dict[Node, None]()

    def skip(self, node: Any, views: bool = False) -> Any:
        """Past casts that lose no precision that the result has, and views that keep every row as it is."""
        dtypes = self.result.dtype, torch.promote_types(self.result.dtype, torch.float32)
        while (
            (tensor := value(node)) is not None and node.args and (source := value(node.args[0])) is not None
        ):
            same_rows = sizes([tensor.numel(), *tensor.shape[-1:]]) == sizes(
                [source.numel(), *source.shape[-1:]]
            )
            if not (
                tensor.dtype in dtypes
                if node.target is CAST
                else views and node.target in _VIEWS and same_rows
            ):
                break
            self.nodes[node], node = None, node.args[0]
        return node

    def arguments(self, node: Any, *targets: Any) -> tuple[Any, ...]:
        if not isinstance(node, Node) or node.target not in targets or node.kwargs:
            return None, None
        self.nodes[node] = None
        return (*map(self.skip, node.args), None)[: max(2, len(node.args))]

    def norm(self, node: Node) -> Norm | None:
        def is_a(target: Any) -> Any:
            return lambda each: getattr(each, "target", None) is target

        weight, scaled = sorted(self.arguments(node, aten.mul.Tensor), key=is_a(aten.mul.Tensor))
        x, scale = sorted(self.arguments(scaled, aten.mul.Tensor), key=is_a(aten.rsqrt.default))
        mean, epsilon, *_ = self.arguments(
            self.arguments(scale, aten.rsqrt.default)[0], aten.add.Tensor, aten.add.Scalar
        )
        squares, axes, *keeps_axis = self.arguments(mean, aten.mean.dim)
        base, power = self.arguments(squares, aten.pow.Tensor_Scalar)
        if base is None or base is not x or power != 2 or not isinstance(epsilon, float):
            return None
        if keeps_axis != [True] or list(axes) not in ([-1], [value(x).ndim - 1]) or value(weight) is None:
            return None
        width, examples = sizes(self.result.shape[-1:]), [example_of(x), example_of(weight)]
        fits = sizes(value(weight).shape) == sizes(value(x).shape[-1:]) == width
        usable = all(
            each is not None and each.dtype == self.result.dtype and each.is_contiguous() for each in examples
        )
        return Norm(x, weight, epsilon) if fits and usable else None


def after_a_kernel(graph: Any, ours: Collection[Node]) -> set[Node]:
    """The nodes that depend on a kernel of Inductor's, whichever of `ours` are replaced.

    Such a kernel starts only when all earlier work is over. So whatever wrote the graph's inputs, such as an
    optimiser's step, is done by the time that a later kernel of ours starts.
    """
    found: set[Node] = set()
    for node in graph.nodes:
        tensor, tags = value(node), getattr(node.target, "tags", ())
        computes = node.target is aten.embedding.default or (
            torch.Tag.pointwise in tags and node.target not in (CAST, aten.clone.default)
        )
        if (computes and tensor is not None and tensor.is_cuda and node not in ours) or not found.isdisjoint(
            node.all_input_nodes
        ):
            found.add(node)
    return found


def has_constant_weights(call: Call, late: Collection[Node]) -> bool:
    """`late` is what `after_a_kernel` gave."""
    weights = [*call.weights, *([call.up] if call.up else ()), *([call.norm.weight] if call.norm else ())]
    stored = (each.args[0] if each.target is aten.permute.default else each for each in weights)
    return (
        call.a in late
        and _rows(call) <= _MOST_CHAINED_ROWS
        and all(each.op == "placeholder" for each in stored)
    )
