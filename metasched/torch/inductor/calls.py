"""Calls of our operator that could stand for nodes of a graph, and how they are put there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Node
from torch.fx.node import map_arg

from metasched.torch.fused_op import fused
from metasched.torch.launching import right_factor, stand_in, workload_of
from metasched.torch.searching import takes_a_range
from metasched.workload import Matmul

aten = torch.ops.aten
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
CAST = torch.ops.prims.convert_element_type.default


def value(node: Any) -> Any:
    """The fake tensor that describes a node's result, or None."""
    found = node.meta.get("val") if isinstance(node, Node) else None
    return found if isinstance(found, torch.Tensor) and found.layout == torch.strided else None


def is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def sizes(symbolic: Sequence[Any]) -> tuple[Any, ...]:
    """Expressions that can be compared without adding a guard to the graph."""
    return tuple(each.node.expr if isinstance(each, torch.SymInt) else each for each in symbolic)


def example_of(node: Node) -> Any:
    """A stand-in with the sizes of the call that is being compiled. None if they depend on data."""
    tensor = value(node)
    shape, strides = (
        [each.node.hint if isinstance(each, torch.SymInt) else each for each in some]
        for some in (tensor.shape, tensor.stride())
    )
    return None if None in shape + strides else stand_in(shape, strides, dtype=tensor.dtype)


@dataclass(frozen=True)
class Successors:
    """Which inputs of a graph start in memory where another ends, by their places among the inputs."""

    inputs: int
    pairs: tuple[tuple[int, int], ...] = ()

    @classmethod
    def among(cls, tensors: Sequence[Any]) -> "Successors":
        weights = {
            place: each
            for place, each in enumerate(tensors)
            if each is not None and each.is_contiguous() and each.numel()
        }
        starts = {each.data_ptr(): place for place, each in weights.items()}
        ends = {place: each.data_ptr() + each.nbytes for place, each in weights.items()}
        # A GPU's allocator puts tensors side by side by chance. Those that no product could join would
        # only change the cache's key from run to run.
        pairs = [
            (place, starts[end])
            for place, end in ends.items()
            if end in starts and weights[place].shape[1:] == weights[starts[end]].shape[1:]
        ]
        return cls(len(tensors), tuple(pairs))

    def in_graph(self, graph: Any) -> dict[Node, Node]:
        """A backward graph has other inputs. A wrong match costs only time: the operator checks addresses."""
        inputs = graph.find_nodes(op="placeholder")
        return {inputs[one]: inputs[other] for one, other in self.pairs} if len(inputs) == self.inputs else {}


@dataclass(frozen=True)
class Norm:
    """An RMSNorm over the last axis."""

    x: Node
    weight: Node
    epsilon: float


@dataclass(frozen=True, eq=False)
class Call:
    a: Node
    weights: tuple[Node, ...]  # B, or several [N,K] that lie in a row
    steps: tuple[str, ...]
    operands: tuple[Node, ...]
    nodes: tuple[Node, ...]  # all that it replaces
    results: tuple[Node, ...]  # those among them that the rest of the graph reads, one for each weight
    shape: Any = None  # of the result, as a reshape's argument, if it is not the product's
    addend: tuple[Node, Any] | None = None  # a term of addmm that no epilogue takes, and its factor
    # For a fusion: the calls that it must beat, and whether Inductor would run its steps as one more kernel.
    unfused: tuple["Call", ...] = ()
    saves_a_pass: bool = False
    gate: str | None = None
    up: Node | None = None  # the gate's second weight
    norm: Norm | None = None  # `a` is then its result, which only says what shape the product has
    constant: bool = False

    @property
    def linear(self) -> bool:
        return len(self.weights) > 1

    @property
    def epilogue(self) -> str:
        return "+".join(self.steps)

    @property
    def device(self) -> Any:
        return value(self.a).device

    @property
    def dynamic(self) -> bool:
        return any(is_symbolic(size) for each in (self.a, *self.weights) for size in value(each).shape)

    @property
    def fusion(self) -> tuple[Any, ...]:
        """The operator's last arguments."""
        norm = (self.norm.weight, self.norm.epsilon) if self.norm else (None, 0.0)
        return self.gate, self.up, *norm, self.constant

    def operator(self, a: Node, db: str | None, search: str | None) -> tuple[Any, ...]:
        """What computes it from `a`, and then the arguments."""
        tunes = search if self.dynamic else None  # later calls may bring another range of M
        arguments = a, list(self.weights), self.linear, self.epilogue, list(self.operands), db, tunes
        return fused, *arguments, *(self.fusion if any(self.fusion) else ())

    def workload(self) -> Matmul | None:
        """At the sizes of the call that is being compiled. Only M can vary within a kernel."""
        a, *weights = examples = [example_of(each) for each in (self.a, *self.weights)]
        if any(each is None for each in examples):
            return None
        fields = {"gate": self.gate, "norm": self.norm and self.norm.epsilon, "constant": self.constant}
        found = workload_of(a, right_factor(weights, self.linear), self.epilogue, self.device, **fields)
        return None if found and self.dynamic and not takes_a_range(found) else found


def outer_products_as_pointwise(graph: Any) -> None:
    """With K = 1 nothing is summed, as in a rotation's angles, and Inductor can fuse what is left."""
    for node in graph.nodes:
        a = value(node.args[0]) if node.target in (aten.mm.default, aten.bmm.default) else None
        if a is not None and sizes(a.shape[-1:]) == (1,):
            node.target = aten.mul.Tensor


def products(graph: Any) -> Iterator[Call]:
    """A call for each mm, addmm, bmm and baddbmm."""
    for node in graph.nodes:
        adds = node.target in (aten.addmm.default, aten.baddbmm.default)
        if not adds and node.target not in (aten.mm.default, aten.bmm.default):
            continue
        alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
        tensors = [value(each) for each in (node, *node.args)]
        if len(node.args) != 2 + adds or any(each is None for each in tensors):
            continue
        if not isinstance(alpha, int | float) or not isinstance(beta, int | float):
            continue
        *term, a, b = node.args
        steps, operands, addend = [f"scale({alpha!r})"] * (alpha != 1), [], None
        if term and beta == 1 and (step := step_that_adds(term[0], node, node)):
            steps, operands = [*steps, step], term
        elif term and beta != 0:
            addend = term[0], beta
        yield Call(a, (b,), tuple(steps), tuple(operands), (node,), (node,), addend=addend)


def step_that_adds(term: Node, to: Node, product: Node) -> str | None:
    """`add` if the term has the shape of `to`, a reshaped product, and `bias` if it is one row of it."""
    tensor, result = value(term), value(product)
    if tensor is None or (tensor.dtype, tensor.device) != (result.dtype, result.device):
        return None
    if (example := example_of(term)) is None or not example.is_contiguous():
        return None
    shape, wanted = sizes(tensor.shape), sizes(value(to).shape)
    if shape == wanted[-1:] == sizes(result.shape[-1:]):
        return "bias"
    return "add" if shape == wanted else None


def rewrite(graph: Any, calls: Sequence[Call], db: str | None, search: str | None) -> None:
    order = {node: place for place, node in enumerate(graph.nodes)}
    replacements: dict[Node, Node] = {}
    for call in calls:
        # An epilogue's operands exist by its last step, and several products' input by the first of them.
        with graph.inserting_before(min(call.results, key=order.__getitem__)):
            a = call.a
            if call.norm:
                a = insert(graph, aten.reshape.default, call.norm.x, [-1, example_of(a).shape[1]])
            result = insert(graph, *call.operator(a, db, search))
            if call.linear:
                start = 0
                for old in call.results:
                    end = start + example_of(old).shape[1]
                    replacements[old], start = insert(graph, aten.slice.Tensor, result, 1, start, end), end
                continue
            if call.addend:
                result = insert(graph, aten.add.Tensor, result, call.addend[0], alpha=call.addend[1])
            if call.shape is not None:
                result = insert(graph, aten.reshape.default, result, call.shape)
            replacements[call.results[0]] = result
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    for node in sorted((each for call in calls for each in call.nodes), key=order.__getitem__, reverse=True):
        graph.erase_node(node)
    graph.lint()


def insert(graph: Any, target: Any, *arguments: Any, **keywords: Any) -> Node:
    node = graph.call_function(target, arguments, keywords)
    values = map_arg(arguments, lambda each: each.meta["val"])
    with detect_fake_mode(values[:1]):
        node.meta["val"] = target(*values, **keywords)
    if target is fused:
        node.meta["eager_input_vals"] = values, {}  # the strides that Inductor must give the operands
    return node
