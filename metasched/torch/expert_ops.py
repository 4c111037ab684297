"""`torch.ops.metasched.experts` and `grouped_mm`. Each chooses its kernel at every call."""

import functools
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from metasched.dispatch.selection import warn_once
from metasched.errors import InputError, summary
from metasched.hardware import resolve_target
from metasched.runtime.capture import loading_during_capture
from metasched.runtime.kernel import Kernel
from metasched.runtime.source import KernelSource, change_listeners
from metasched.runtime.torch_state import hidden_from_dynamo
from metasched.sources.choosing import Part, parts_of
from metasched.sources.loading import load_part
from metasched.sources.opening import open_source
from metasched.torch.launching import built_default
from metasched.workload import Experts, GroupedMatmul
from metasched.workload.routed import Routed
from metasched.workload.routing import UNIFORM

# The ranges of tokens that have a default kernel. More go in slices, since a check's cost grows with them.
_DEFAULT_TOKENS = {"cpu": ((1, 16), (17, 128)), "cuda": ((1, 16), (17, 256), (257, 4096))}

log = logging.getLogger("metasched")

_library = torch.library.Library("metasched", "FRAGMENT")
_library.define(
    "experts(Tensor x, Tensor gate_up, Tensor down, Tensor ids, Tensor routing_weights, Tensor[] biases,"
    " str layer, str? db) -> Tensor"
)
_library.define("experts_backward(Tensor gradient, Tensor like) -> Tensor")
_library.define(
    "grouped_mm(Tensor a, Tensor b, Tensor ends, str? db) -> Tensor",
    tags=tuple(getattr(torch.Tag, name) for name in ["needs_exact_strides"] if hasattr(torch.Tag, name)),
)
experts, grouped_mm = torch.ops.metasched.experts.default, torch.ops.metasched.grouped_mm.default


def _loading(device: Any) -> AbstractContextManager[None]:
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return loading_during_capture() if capturing else nullcontext()


class Stored:
    """What a source holds for a workload of one row: at any number of rows, and for whatever routing."""

    def __init__(self, like: Routed, device: Any, db: str | None) -> None:
        self.parts: list[Part] = []
        self._device, self._kernels = device, dict[int, Kernel | None]()
        try:
            self._source: KernelSource = open_source(db)
            found = self._source.find(target := resolve_target(str(device)), kind=like.kind)
        except Exception as error:
            reason = summary(error)
            warn_once((reason,), f"no tuned experts are used until metasched.refresh(): {reason}")
            return
        for tuned in found:
            stored: Any = tuned.best.workload
            if replace(stored.at(1), routing=UNIFORM) == like:
                parts = parts_of(tuned, target, own_library=True)
                self.parts += [replace(each, rows=each.rows or stored.rows) for each in parts]
        self.parts.sort(key=lambda each: len(each.record.workload.rows or ()))

    def part(self, rows: int) -> Part | None:
        return next((each for each in self.parts if rows in (each.rows or ())), None)

    def kernel(self, rows: int) -> Kernel | None:
        """None where nothing is tuned, the library won, or the kernel cannot be loaded."""
        if (part := self.part(rows)) is None or part.call:
            return None
        if (key := part.record.id) not in self._kernels:
            try:
                with _loading(self._device):
                    self._kernels[key] = load_part(self._source, part, resolve_target(str(self._device)))
            except Exception as error:
                log.warning("the kernel for %s cannot be used: %s", part.record.workload, summary(error))
                self._kernels[key] = None
        return self._kernels[key]

    def spans(self) -> tuple[tuple[int, int], ...]:
        """The least and the most rows of each stretch that kernels serve."""
        stretches = [each.rows for each in self.parts if each.rows]
        edges = sorted({edge for rows in stretches for edge in (rows.start, rows.stop)})
        found: list[tuple[int, int]] = []
        for start, stop in itertools.pairwise(edges):
            if self.kernel(start):
                found.append((found.pop()[0] if found and found[-1][1] == start - 1 else start, stop - 1))
        return tuple(found)


stored_for = functools.lru_cache(maxsize=256)(Stored)
change_listeners.append(stored_for.cache_clear)


def within(rows: Any, spans: Sequence[Sequence[int]]) -> bool:
    """While a graph is compiled, this makes it hold for those numbers of rows that give the same answer."""
    return any(least <= rows and rows <= most for least, most in spans)


def described(layer: Experts) -> str:
    """As the operator takes it. The tokens, `top_k` and the dtype are those of each call."""
    return json.dumps(layer.describe(defaults=False))


@functools.lru_cache(maxsize=256)
def layer_for(description: str, top_k: int, dtype: Any) -> Experts:
    """For one token. With packed weights, float32 inputs are rounded to bfloat16."""
    fields = json.loads(description)
    narrow = torch.bfloat16 if dtype is torch.float32 and fields.get("weights") else dtype
    return Experts.from_description(fields | {"top_k": top_k, "dtype": narrow})


@functools.lru_cache(maxsize=256)
def _default_kernel(layer: Experts, least: int, most: int, device: Any) -> Kernel:
    with _loading(device):
        return built_default(layer, layer.with_rows(least, most), device)


def _runs(layer: Experts, tokens: int, device: Any, db: str | None) -> Iterator[tuple[slice, Kernel]]:
    stored, defaults = stored_for(layer, device, db), _DEFAULT_TOKENS[device.type]
    step = tokens if stored.kernel(tokens) else defaults[-1][1]
    for first in range(0, tokens, step):
        count = min(step, tokens - first)
        kernel = stored.kernel(count) or _default_kernel(
            layer, *next(each for each in defaults if count <= each[1]), device
        )
        yield slice(first, first + count), kernel


def _experts(
    x: Any,
    gate_up: Any,
    down: Any,
    ids: Any,
    shares: Any,
    biases: list[Any],
    description: str,
    db: str | None,
) -> Any:
    """Where nothing is tuned, a default kernel runs. Kernels check their operands themselves."""
    if x.ndim != 2 or ids.ndim != 2 or len(ids) != len(x):
        raise InputError(
            f"experts take [tokens,hidden] and [tokens,top_k], not {list(x.shape)} and {list(ids.shape)}"
        )
    if not len(x):
        return x.new_empty(x.shape)
    layer = layer_for(description, ids.shape[1], x.dtype)
    rows = x.to(dtype := getattr(torch, layer.dtype))
    named = {name: each.to(dtype) for name, each in zip(("gate_up_bias", "down_bias"), biases, strict=False)}
    results = [
        kernel(rows[part], gate_up, down, ids[part], shares[part], **named)
        for part, kernel in _runs(layer, len(x), x.device, db)
    ]
    return (torch.cat(results) if results[1:] else results[0]).to(x.dtype)


def _no_gradient(gradient: Any, like: Any) -> Any:
    raise InputError("quantised experts have no gradients; train the model with its experts in 16 bits")


def _remember_inputs(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:5], *inputs[5])


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    """An operator raises the error, so that a model outside `no_grad` still runs, and still compiles."""
    found = [
        torch.ops.metasched.experts_backward(gradient, each) if each.requires_grad else None
        for each in ctx.saved_tensors
    ]
    return *found[:5], found[5:], None, None


def product_of(a: Any, b: Any, groups: int) -> tuple[GroupedMatmul, Any, Any] | None:
    """For the operands of PyTorch's `grouped_mm`: the workload, and them as its kernel takes them."""
    if a.ndim != 2 or a.dtype != b.dtype or not a.numel() or not b.numel():
        return None
    if b.ndim == 2:
        layout, a, (n, k) = "tn", a.mT, (len(a), b.shape[1])
    else:
        layout, (k, n) = "nt" if b.mT.is_contiguous() else "nn", b.shape[1:]
        b = b.mT if layout == "nt" else b
    if not (a.is_contiguous() and b.is_contiguous()):
        return None
    return _product(n, k, groups, a.dtype, layout), a, b


@functools.lru_cache(maxsize=256)
def _product(n: int, k: int, groups: int, dtype: Any, layout: str) -> GroupedMatmul:
    return GroupedMatmul(1, n, k, groups, dtype, layout=layout)


def _grouped_mm(a: Any, b: Any, ends: Any, db: str | None) -> Any:
    """Where no kernel serves, PyTorch's runs."""
    if found := product_of(a, b, len(ends)):
        like, left, right = found
        if kernel := stored_for(like, a.device, db).kernel(len(left)):
            return kernel(left, right, ends)
    return torch.nn.functional.grouped_mm(a, b, offs=ends).contiguous()


def _grouped_mm_fake(a: Any, b: Any, ends: Any, db: str | None) -> Any:
    return a.new_empty(*ends.shape[: b.ndim == 2], a.shape[0], b.shape[-1])


_OPERATORS: dict[str, tuple[Any, Any]] = {
    "experts": (_experts, lambda x, *_: x.new_empty(x.shape)),
    "experts_backward": (_no_gradient, lambda gradient, like: torch.empty_like(like)),
    "grouped_mm": (_grouped_mm, _grouped_mm_fake),
}
for _name, (_real, _fake) in _OPERATORS.items():
    _library.impl(_name, hidden_from_dynamo(_real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"metasched::{_name}", _fake, lib=_library)
torch.library.register_autograd(experts, _backward, setup_context=_remember_inputs, lib=_library)
