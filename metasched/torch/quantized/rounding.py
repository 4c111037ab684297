"""`optimize(weights=...)`: rounds a model's layers to a format, and tunes them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from time import monotonic
from typing import Any

import torch

from metasched.errors import InputError
from metasched.hardware import usable_cpus
from metasched.quantization import quantize
from metasched.torch.examples import Example
from metasched.torch.launching import choice_for
from metasched.torch.layers import as_linear, find_layers
from metasched.torch.quantized.joining import lay_out_siblings
from metasched.torch.quantized.layer import QuantizedLinear, make_quantized
from metasched.torch.quantized.operator import layer_workload
from metasched.torch.reports import LayerReport, Report, RowsReport
from metasched.torch.request import Request
from metasched.torch.searching import over
from metasched.workload import Matmul
from metasched.workload.formats import Packing, format_of
from metasched.workload.quantized import ROUNDED_WITH

_MOST_THREADS = 16  # each holds one weight on the host


def _layers_to_round(model: Any, weights: str) -> tuple[dict[str, Any], dict[str, str]]:
    """By name, and why not the others."""
    named, skipped = find_layers(model)
    holders = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    encoders = [each for each in model.modules() if isinstance(each, torch.nn.TransformerEncoderLayer)]
    for name, layer in named.items():
        if layer is head or holders[id(layer.weight)] > 1:
            skipped[name] = "not rounded: the output layer and shared weights keep their precision"
        elif any(layer in each.children() for each in encoders):
            skipped[name] = "not rounded: its parent reads its weight directly"
        elif layer.weight.dtype is torch.float64:
            skipped[name] = "not rounded: its weight is float64"
        else:
            try:
                Packing(format_of(weights), *as_linear(layer).shape)
            except InputError as error:
                skipped[name] = f"not rounded: {error}"
    return {name: layer for name, layer in named.items() if name not in skipped}, skipped


def _scalings(layers: Mapping[Any, Packing], scaling: str | None) -> dict[Any, str]:
    """For the layers that are to round their inputs to fp8, and those that do so already."""
    found = {layer: layer.scaling for layer in layers if isinstance(layer, QuantizedLinear) and layer.scaling}
    if scaling is None:
        return found
    if scaling not in ROUNDED_WITH:
        raise InputError(f"unknown scaling {scaling!r}; use {' or '.join(ROUNDED_WITH)}")
    suited = {layer: scaling for layer, each in layers.items() if each.format.name == ROUNDED_WITH[scaling]}
    if not suited:
        raise InputError(f"scaling {scaling} is for layers with {ROUNDED_WITH[scaling]} weights; found none")
    return found | suited


def _workloads(
    example: Example, layers: Mapping[Any, Packing], scalings: Mapping[Any, str]
) -> dict[Any, Counter[Matmul]]:
    """How often each layer has each workload in the example, once it is packed like this."""
    seen: dict[Any, Counter[Matmul]] = defaultdict(Counter)

    def note(layer: Any, _inputs: Any, y: Any) -> None:
        if rows := y.numel() // (packing := layers[layer]).n:
            sizes, scheme = (rows, packing.n, packing.k), f"{packing.format.name}+{scalings.get(layer, '')}"
            seen[layer][layer_workload(*sizes, y.dtype, scheme, layer.bias is not None)] += 1

    with example.preserving(), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        example.prepared()()
    return seen


def optimize_quantized(model: Any, weights: str | None, scaling: str | None, request: Request) -> Report:
    """Layers that are quantised already are tuned too."""
    start, example, db = monotonic(), request.example, request.db
    rounded, skipped = ({}, {}) if weights is None else _layers_to_round(model, format_of(weights).name)
    packed = {name: each for name, each in model.named_modules() if isinstance(each, QuantizedLinear)}
    packings = {layer: layer.weight.packing for layer in packed.values()}
    packings |= {layer: Packing(format_of(weights), *as_linear(layer).shape) for layer in rounded.values()}
    scalings = _scalings(packings, scaling)
    seen = _workloads(example, packings, scalings) if example else {}
    _round({layer: packings[layer] for layer in rounded.values()}, db)
    for layer in packed.values():
        layer.db = db or layer.db
    for layer, its_own in scalings.items():
        layer.scaling = its_own
    wanted = {layer: _for_rows(counts, request.tokens) for layer, counts in seen.items()}
    failures = _tune(wanted, request)
    lay_out_siblings(model)
    layers = tuple(
        _layer_report(name, layer, wanted.get(layer, ()), failures)
        for name, layer in (packed | rounded).items()
    )
    return Report(layers, skipped, monotonic() - start)


def _round(layers: Mapping[Any, Packing], db: str | None) -> None:
    """NumPy does it on the host, and frees the interpreter for other threads meanwhile."""
    threads = ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS))
    try:
        weights = threads.map(lambda layer: quantize(as_linear(layer), layers[layer].format.name), layers)
        for layer, weight in zip(layers, weights, strict=True):
            make_quantized(layer, weight, None, db)
    finally:
        threads.shutdown(cancel_futures=True)


def _for_rows(counts: Counter[Matmul], rows: Sequence[range] | None) -> Counter[Matmul]:
    return Counter({each: counts.total() for seen in counts for each in over(rows, seen)}) if rows else counts


def _tune(wanted: Mapping[Any, Counter[Matmul]], request: Request) -> dict[Any, str]:
    searches: dict[tuple[Any, str | None], Counter[Matmul]] = defaultdict(Counter)
    for layer, counts in wanted.items():
        searches[layer.packed_v1.device, layer.db].update(counts)
    return request.tune(searches)


def _layer_report(name: str, layer: Any, workloads: Any, failures: Mapping[Any, str]) -> LayerReport:
    choices = []
    for each in workloads:
        kernel = choice_for(each.at(each.m), layer.packed_v1.device, layer.db).kernel
        reason = None if kernel else f"a default kernel runs: {failures.get(each, 'the time was up')}"
        what = f"with {layer.format} weights" + " and fp8 inputs" * bool(layer.scaling)
        choices.append(
            RowsReport(each.min_m or each.m, each.m, what, kernel.name if kernel else None, reason, None)
        )
    return LayerReport(name, layer.out_features, layer.in_features, None, tuple(choices))
