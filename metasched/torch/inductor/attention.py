"""Finds attention for one new token, which is most of what lies between a decoding step's products.

Models repeat their keys and values for each head of a group, and then call a kernel that is made for many
queries. The fastest other way to write that takes its place.
"""

import functools
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.nn.functional import scaled_dot_product_attention as attention

from metasched.torch.inductor.attention_op import can_attend, store_and_attend
from metasched.torch.inductor.attention_ways import Step, Way, faster_way, gains_by_storing
from metasched.torch.inductor.cache_updates import Update, traced_value, update_before

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


def rewrite_attention(module: Any) -> bool:
    """In Dynamo's graph, before PyTorch has chosen a kernel for it. Says whether anything changed."""
    changed = False
    for node in [each for each in module.graph.nodes if each.target is attention]:
        given = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        if (step := _step_of(node, given)) is None:
            continue
        update = update_before(node, given, step.heads) if can_attend(step.dtype, step.width) else None
        if update and gains_by_storing(step, update.cosines is not None):
            _replace_with_update(node, given, step, update)
        elif way := faster_way(step):
            _replace(node, given, step, way)
        else:
            continue
        changed = True
    module.recompile()
    return changed


def _replace(node: Node, given: dict[str, Any], step: Step, way: Way) -> None:
    graph = node.graph
    proxy = functools.partial(Proxy, tracer=GraphAppendingTracer(graph))
    operands = [proxy(given["query"])]
    for each in (given["key"], given["value"]):
        if step.heads == 1:
            operands.append(proxy(each))
            continue
        with graph.inserting_before(each):  # where the model took its copy
            operands.append(proxy(each.args[0]).select(2, 0).clone())
    with graph.inserting_before(node):
        result = way(*operands, *[proxy(given["attn_mask"])] if step.mask_dtype else ())
        node.replace_all_uses_with(result.contiguous().node)
    graph.erase_node(node)


def _replace_with_update(node: Node, given: dict[str, Any], step: Step, update: Update) -> None:
    arguments = (*update[:3], given.get("attn_mask"), step.scale, *update[3:-1])
    node.target, node.args, node.kwargs = store_and_attend, arguments, {}
    for each in sorted(update.nodes, reverse=True):
        node.graph.erase_node(each)


def _repeats(node: Node) -> int:
    """How often the model has repeated each head: by expanding a new axis, and merging it with the heads'."""
    source = traced_value(node.args[0]) if node.op == "call_method" and node.target == "reshape" else None
    if source is None or source.ndim != 5 or source.stride(2) or len(node.users) > 1:
        return 1
    batch, groups, repeats, *rest = source.shape
    return int(repeats) if node.meta["example_value"].shape == (batch, groups * repeats, *rest) else 1


def _step_of(node: Node, given: dict[str, Any]) -> Step | None:
    tensors = [traced_value(each) for each in (node, given["query"], given["key"], given["value"])]
    if any(each is None or each.ndim != 4 or each.dtype != tensors[0].dtype for each in tensors):
        return None
    result, query, keys, values = tensors
    (batch, heads, length, width), mask = keys.shape, traced_value(given.get("attn_mask"))
    if query.shape != (batch, heads, 1, width) or values.shape != keys.shape or not keys.numel():
        return None
    if given.get("attn_mask") is not None and (mask is None or mask.shape[1:] != (1, 1, length)):
        return None
    scale = width**-0.5 if given.get("scale") is None else given["scale"]
    if given.get("dropout_p") or given.get("is_causal") or not isinstance(scale, float):
        return None
    if result.dtype is torch.float64 or not result.is_contiguous():
        return None
    repeats = _repeats(given["key"]) if _repeats(given["key"]) == _repeats(given["value"]) else 1
    kinds = result.dtype, None if mask is None else mask.dtype, result.device
    return Step(batch, heads // repeats, repeats, length, width, scale, *kinds)
