"""Attention for one new token, which is most of what lies between a decoding step's products.

Models repeat their keys and values for each head of a group, and then call a kernel that is made for many
queries. Other ways to write that are compiled by Inductor and raced against the model's own.
"""

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch._inductor
from torch._guards import tracing
from torch.fx import Node, Proxy
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.proxy import GraphAppendingTracer
from torch.nn.functional import scaled_dot_product_attention as attention

from metasched.errors import ToolchainError, summary
from metasched.torch.examples import difference
from metasched.torch.inductor.attention_op import attend, can_attend
from metasched.torch.timing import compare, device_timer

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_CALLS, _RACE_SECONDS = 8, 0.05
_MOST_DIFFERENCE = 0.02
# Inductor's options for a graph with such a step, so that it writes the new key and value in one launch.
FOR_DECODING = {"combo_kernels": True, "combo_kernels_pointwise_only": True}

log = logging.getLogger("metasched")


@dataclass(frozen=True)
class Step:
    """The ways to compute it, which work on tensors and on a graph's proxies alike.

    The query is [batch, groups x heads, 1, width], and the keys and values [batch, groups, length, width].
    """

    batch: int
    groups: int
    heads: int  # of queries, in each group
    length: int
    width: int
    scale: float
    dtype: Any
    mask_dtype: Any  # None without a mask
    device: Any

    def repeated(self, query: Any, keys: Any, values: Any, mask: Any = None) -> Any:
        keys, values = (
            each.unsqueeze(2).expand(-1, -1, self.heads, -1, -1).flatten(1, 2) for each in (keys, values)
        )
        return attention(query, keys, values, attn_mask=mask, scale=self.scale)

    def folded(self, query: Any, keys: Any, values: Any, mask: Any = None) -> Any:
        """A group's heads become its queries, so nothing is repeated."""
        query = query.reshape(self.batch, self.groups, self.heads, self.width)
        return attention(query, keys, values, attn_mask=mask, scale=self.scale).reshape(
            self.batch, -1, 1, self.width
        )

    def summed(self, query: Any, keys: Any, values: Any, mask: Any = None) -> Any:
        """Two reductions. Each output repeats the softmax, which keeps that in the second one's kernel."""
        scores = self._scores(query, keys, mask).expand(-1, -1, -1, self.width, -1)
        return self._weighted(scores, values)

    def staged(self, query: Any, keys: Any, values: Any, mask: Any = None) -> Any:
        """The softmax is a third reduction, between the two."""
        return self._weighted(self._scores(query, keys, mask), values)

    def fused(self, query: Any, keys: Any, values: Any, mask: Any = None) -> Any:
        """A kernel of ours, during which the next product loads its weights."""
        return attend(query, keys, values, mask, self.scale)

    def _scores(self, query: Any, keys: Any, mask: Any) -> Any:
        """[batch, groups, heads, 1, length]. Inductor fuses the query's rotation into this."""
        query = query.reshape(self.batch, self.groups, self.heads, 1, self.width).float()
        scores = (query * keys.unsqueeze(2).float()).sum(-1) * self.scale
        if self.mask_dtype is not None:
            scores = scores.masked_fill(~mask, -math.inf) if self.mask_dtype is torch.bool else scores + mask
        return scores.unsqueeze(3)

    def _weighted(self, scores: Any, values: Any) -> Any:
        # The clamps give zeros for a query that may see no key, as PyTorch does.
        weights = (scores - scores.amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)).exp()
        total = (weights * values.transpose(2, 3).unsqueeze(2).float()).sum(-1)
        return (total / weights.sum(-1).clamp(min=1)).to(self.dtype).reshape(self.batch, -1, 1, self.width)

    def random_inputs(self) -> list[Any]:
        generator = torch.Generator(self.device)
        stored = (self.batch, self.groups, self.length, self.width)
        shapes = (self.batch, self.groups * self.heads, 1, self.width), stored, stored
        found = [
            torch.randn(each, dtype=self.dtype, device=self.device, generator=generator) for each in shapes
        ]
        mask = torch.ones(self.batch, 1, 1, self.length, dtype=self.mask_dtype, device=self.device)
        return found + [mask] * (self.mask_dtype is not None)


def rewrite_attention(module: Any) -> bool:
    """In Dynamo's graph, before PyTorch has chosen a kernel for it. Says whether anything changed."""
    graph, changed = module.graph, False
    for node in [each for each in graph.nodes if each.target is attention]:
        given = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        if (step := _step_of(node, given)) is None or (way := faster_way(step)) is None:
            continue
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
        changed = True
    module.recompile()
    return changed


def _example(node: Any) -> Any:
    """None unless it is a plain tensor of fixed sizes."""
    found: Any = node.meta.get("example_value") if isinstance(node, Node) else None
    plain = isinstance(found, torch._subclasses.FakeTensor) and not found.requires_grad
    return found if plain and all(isinstance(size, int) for size in found.shape) else None


def _repeats(node: Node) -> int:
    """How often the model has repeated each head: by expanding a new axis, and merging it with the heads'."""
    source = _example(node.args[0]) if node.op == "call_method" and node.target == "reshape" else None
    if source is None or source.ndim != 5 or source.stride(2) or len(node.users) > 1:
        return 1
    batch, groups, repeats, *rest = source.shape
    return int(repeats) if node.meta["example_value"].shape == (batch, groups * repeats, *rest) else 1


def _step_of(node: Node, given: dict[str, Any]) -> Step | None:
    tensors = [_example(each) for each in (node, given["query"], given["key"], given["value"])]
    if any(each is None or each.ndim != 4 or each.dtype != tensors[0].dtype for each in tensors):
        return None
    result, query, keys, values = tensors
    (batch, heads, length, width), mask = keys.shape, _example(given.get("attn_mask"))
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


@functools.cache
def faster_way(step: Step) -> Callable[..., Any] | None:
    """None if the model's own is as fast. On a CPU the race would take longer than most models to compile."""
    if step.device.type != "cuda":
        return None
    try:
        with tracing(None), torch.no_grad(), torch.autocast("cuda", enabled=False):
            return _race(step)
    except Exception as error:
        log.warning("attention is left as it is, because its race failed: %s", summary(error))
        return None


def _race(step: Step) -> Callable[..., Any] | None:
    inputs = step.random_inputs()

    def timer_of(way: Callable[..., Any]) -> Callable[[], float] | None:
        traced = make_fx(lambda *tensors: [way(*tensors)], tracing_mode="fake")(*inputs)
        compiled: Any = torch._inductor.compile(traced, inputs, dict(FOR_DECODING))
        try:
            if difference([step.repeated(*inputs)], compiled(*inputs)) > _MOST_DIFFERENCE:
                return None
        except ToolchainError as error:  # a program that only runs a bundle may lack NVRTC or its headers
            log.info("attention, %s, cannot be built: %s", way.__name__, error)
            return None
        return device_timer(lambda: [compiled(*inputs) for _ in range(_CALLS)], step.device)

    savings, own = {}, timer_of(step.repeated)
    ways = [step.summed, step.staged, *[step.folded] * (step.heads > 1)]
    for way in ways + [step.fused] * can_attend(step.dtype, step.width):
        if own and (timer := timer_of(way)):
            savings[way] = compare(own, timer, _RACE_SECONDS).saved / _CALLS
            log.info("attention, %s, saves %.1f us", way.__name__, savings[way] * 1e6)
    return max((way for way in savings if savings[way] > 0), key=savings.__getitem__, default=None)
