"""The ways to compute attention for one new token. Inductor compiles them, and they race the model's own."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch._inductor
from torch._guards import tracing
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as attention

from metasched.errors import ToolchainError, summary
from metasched.torch.examples import difference
from metasched.torch.inductor.attention_op import attend, can_attend, store, store_and_attend
from metasched.torch.timing import Timer, compare, device_timer

_CALLS, _RACE_SECONDS = 8, 0.05
_MOST_DIFFERENCE = 0.02
# Inductor's options for a graph with such a step, so that its small kernels share launches.
FOR_DECODING = {"combo_kernels": True, "combo_kernels_pointwise_only": True}

Way = Callable[..., Any]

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

    def random_update(self, rotates: bool) -> list[Any]:
        """What `store` takes after the query and the cache."""
        generator = torch.Generator(self.device).manual_seed(1)
        new_key, new_value, *angles = (
            torch.randn(self.batch, heads, 1, self.width, device=self.device, generator=generator)
            for heads in (self.groups, self.groups, 1)
        )
        rotation = [each(*angles).to(self.dtype) if rotates else None for each in (torch.cos, torch.sin)]
        position = torch.tensor([self.length // 2], device=self.device)
        return [new_key.to(self.dtype), new_value.to(self.dtype), position, *rotation]

    def random_inputs(self) -> list[Any]:
        generator = torch.Generator(self.device)
        stored = (self.batch, self.groups, self.length, self.width)
        shapes = (self.batch, self.groups * self.heads, 1, self.width), stored, stored
        found = [
            torch.randn(each, dtype=self.dtype, device=self.device, generator=generator) for each in shapes
        ]
        mask = torch.ones(self.batch, 1, 1, self.length, dtype=self.mask_dtype, device=self.device)
        return found + [mask] * (self.mask_dtype is not None)


@functools.cache
def faster_way(step: Step) -> Way | None:
    """None if the model's own is as fast."""
    ways = [step.summed, step.staged, *[step.folded] * (step.heads > 1)]
    ways += [step.fused] * can_attend(step.dtype, step.width)
    return _winner(step, step.repeated, ways, step.random_inputs)


@functools.cache
def gains_by_storing(step: Step, rotates: bool) -> bool:
    """Whether one launch beats the model's update of its cache, followed by the best other way."""
    attends = faster_way(step) or step.repeated

    def apart(query: Any, keys: Any, values: Any, *rest: Any) -> Any:
        return attends(store(query, keys, values, *rest[-5:]), keys, values, *rest[:-5])

    def storing(query: Any, keys: Any, values: Any, *rest: Any) -> Any:
        mask = rest[0] if step.mask_dtype else None
        return store_and_attend(query, keys, values, mask, step.scale, *rest[-5:])

    return bool(_winner(step, apart, [storing], lambda: step.random_inputs() + step.random_update(rotates)))


def _winner(step: Step, own: Way, ways: Sequence[Way], inputs: Callable[[], list[Any]]) -> Way | None:
    """On a CPU the race would take longer than most models to compile."""
    if step.device.type != "cuda":
        return None
    try:
        with tracing(None), torch.no_grad(), torch.autocast("cuda", enabled=False):
            savings, expected = {}, own(*inputs())
            before = _timer_of(own, inputs(), expected)
            for way in ways:
                if before and (timer := _timer_of(way, inputs(), expected)):
                    savings[way] = compare(before, timer, _RACE_SECONDS).saved / _CALLS
                    log.info("attention, %s, saves %.1f us", way.__name__, savings[way] * 1e6)
    except Exception as error:
        log.warning("attention is left as it is, because its race failed: %s", summary(error))
        return None
    return max((way for way in savings if savings[way] > 0), key=savings.__getitem__, default=None)


def _timer_of(way: Way, inputs: list[Any], expected: Any) -> Timer | None:
    """None if it is wrong, or cannot be built. Only the last inputs may be None."""
    tensors = [each for each in inputs if each is not None]
    traced = make_fx(lambda *some: [way(*some, *inputs[len(some) :])], tracing_mode="fake")(*tensors)
    compiled: Any = torch._inductor.compile(traced, tensors, dict(FOR_DECODING))
    try:
        if difference([expected], compiled(*tensors)) > _MOST_DIFFERENCE:
            return None
    except ToolchainError as error:  # a program that only runs a bundle may lack NVRTC or its headers
        log.info("attention, %s, cannot be built: %s", way.__name__, error)
        return None
    return device_timer(lambda: [compiled(*tensors) for _ in range(_CALLS)], expected.device)
