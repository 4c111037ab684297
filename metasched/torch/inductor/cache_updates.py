"""Finds what a model does between its Q, K and V and its attention: the rotation, and the cache's update.

Inductor's kernel for those could overlap neither the product before it nor the attention after it.
"""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from metasched.torch.inductor.attention_op import can_rotate, store_and_attend
from metasched.torch.inductor.calls import aten, insert, value


class Update(NamedTuple):
    """Nodes of Dynamo's graph, as `store` takes them."""

    query: Node
    keys: Node
    values: Node
    new_key: Node
    new_value: Node
    position: Node
    cosines: Node | None
    sines: Node | None
    nodes: frozenset[Node]  # all that it stands for


class _Rotation(NamedTuple):
    x: Node
    tables: tuple[Node, Node]  # the cosines and the sines
    nodes: list[Node]


def traced_value(node: Any) -> Any:
    """The fake tensor of a node of Dynamo's graph. None unless it is a plain one of fixed sizes."""
    found: Any = node.meta.get("example_value") if isinstance(node, Node) else None
    plain = isinstance(found, torch._subclasses.FakeTensor) and not found.requires_grad
    return found if plain and all(isinstance(size, int) for size in found.shape) else None


def update_before(attention: Node, given: Mapping[str, Any], repeats: int) -> Update | None:
    """As much of it as can wait until `attention`, whose arguments are `given`."""
    (keys, key_nodes), (values, value_nodes) = (_cache_of(given[each], repeats) for each in ("key", "value"))
    stores = (
        _store_into(keys, [attention, *key_nodes][-1]),
        _store_into(values, [attention, *value_nodes][-1]),
    )
    if None in stores:
        return None
    (*_, position, new_key), (*_, same_position, new_value) = (each.args for each in stores)
    if same_position is not position:
        return None
    query, nodes = given["query"], frozenset([*key_nodes, *value_nodes, *stores])
    found = [Update(query, keys, values, new_key, new_value, position, None, None, nodes)]
    if (first := _rotation(query)) and (second := _rotation(new_key)) and first.tables == second.tables:
        nodes = nodes.union(first.nodes, second.nodes)
        found.insert(0, Update(first.x, keys, values, second.x, new_value, position, *first.tables, nodes))
    return next((each for each in found if _can_wait(each, attention, given.get("attn_mask"))), None)


def _arguments(node: Any, target: Any, count: int) -> tuple[Any, ...]:
    matches = isinstance(node, Node) and node.target == target and len(node.args) == count and not node.kwargs
    return tuple(node.args) if matches else (None,) * count


def _cache_of(node: Node, repeats: int) -> tuple[Any, list[Node]]:
    """What attention's keys or values repeat, and the nodes that repeat it, from the last to the first."""
    if repeats == 1:
        return node, []
    expanded: Any = node.args[0]
    widened = expanded.args[0] if expanded.target == "expand" else None
    cache, index = _arguments(widened, operator.getitem, 2)
    whole = slice(None)
    if index != (whole, whole, None, whole, whole) or traced_value(cache) is None:
        return None, []
    # Sequences that share one cache would have it expanded along a second axis.
    only_repeats = traced_value(cache).numel() * repeats == traced_value(node).numel()
    return cache if only_repeats else None, [node, expanded, widened]


def _store_into(cache: Any, reader: Any) -> Any:
    """The last use of `cache` before `reader`, if that stores one token."""
    if traced_value(cache) is None or cache.op != "placeholder":
        return None
    last = max((each for each in cache.users if each < reader), default=None)
    into, axis, position, new = _arguments(last, "index_copy_", 4)
    if (
        into is not cache
        or axis not in (2, -2)
        or traced_value(position) is None
        or traced_value(new) is None
    ):
        return None
    cache, position, new = map(traced_value, (cache, position, new))
    fits = cache.ndim == 4 and new.shape == (*cache.shape[:2], 1, cache.shape[3]) and new.dtype == cache.dtype
    is_an_index = (position.shape, position.dtype, position.device) == ((1,), torch.int64, cache.device)
    return last if fits and is_an_index else None


def _rotation(node: Node) -> _Rotation | None:
    """If it is `x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin`."""
    straight, turned = _arguments(node, operator.add, 2)
    (x, cosines), (halves, sines) = (_arguments(each, operator.mul, 2) for each in (straight, turned))
    if (
        any(traced_value(each) is None for each in (x, cosines, sines, halves))
        or halves.target is not torch.cat
    ):
        return None
    parts, *axis = list(halves.args) + list(halves.kwargs.values())
    if axis not in ([-1], [3]) or len(parts) != 2:
        return None
    result, (second,) = traced_value(node), _arguments(parts[0], operator.neg, 1)
    batch, _, _, width = result.shape
    cuts = [(x, (..., slice(width // 2, None))), (x, (..., slice(width // 2)))]
    if [_arguments(each, operator.getitem, 2) for each in (second, parts[1])] != cuts:
        return None
    tables = (batch, 1, 1, width), (1, 1, 1, width)
    if traced_value(x).shape != result.shape or any(
        traced_value(each).shape not in tables for each in (cosines, sines)
    ):
        return None
    if not can_rotate(width) or any(traced_value(each).dtype != result.dtype for each in (x, cosines, sines)):
        return None
    return _Rotation(x, (cosines, sines), [node, straight, turned, halves, *parts, second])


def _memory(node: Node) -> Any:
    """The same object for a tensor and its views."""
    found = node.meta.get("example_value")
    is_strided = isinstance(found, torch.Tensor) and found.layout == torch.strided
    return found.untyped_storage() if is_strided else None


def _can_wait(update: Update, attention: Node, mask: Node | None) -> bool:
    """Whether no other node reads its steps, or uses the memory of its operands meanwhile."""
    operands = [each for each in (*update[:-1], mask) if isinstance(each, Node)]
    if any(
        user not in update.nodes and user is not attention for each in update.nodes for user in each.users
    ):
        return False
    memories = [_memory(each) for each in operands]
    if not update.nodes.isdisjoint(operands) or any(memories.count(each) > 1 for each in memories[1:3]):
        return False
    node = min(update.nodes)
    while (node := node.next) is not attention:
        if node not in update.nodes and any(_memory(each) in memories for each in node.all_input_nodes):
            return False
    return True


def gather_positions(graph: Any) -> None:
    """In Inductor's graph. Each layer counts its tokens, which would put a kernel before its attention."""
    calls = [each for each in graph.nodes if each.args and each.args[0] is store_and_attend]
    if len(calls) < 2:
        return
    first, positions = calls[0], {}
    device = value(first.kwargs["position"]).device
    for call in calls:
        position = call.kwargs["position"]
        if value(position).device == device and _hoist(position, first):
            positions[call] = position
    with graph.inserting_before(first):
        together = insert(graph, aten.cat.default, list(positions.values()))
        for place, call in enumerate(positions):
            call.update_kwarg("position", insert(graph, aten.slice.Tensor, together, 0, place, place + 1))


def _hoist(node: Node, before: Node) -> bool:
    """Moves it up, and its inputs, if they only compute with integers. Says whether it now lies before."""
    if node < before:
        return True
    if (found := value(node)) is None or found.dtype is not torch.int64 or not hasattr(node.target, "tags"):
        return False
    if node.is_impure() or not all(_hoist(each, before) for each in node.all_input_nodes):
        return False
    before.prepend(node)
    return True
