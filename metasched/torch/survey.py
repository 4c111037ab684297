"""Watches a model run: the products of its layers, which of them share an input, and their time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import torch

from metasched.dispatch.torch_product import plain
from metasched.torch.examples import Example
from metasched.torch.launching import right_factor, stand_in, workload_of
from metasched.torch.layers import as_linear, is_linear
from metasched.torch.plans import gradient_factors
from metasched.workload import Matmul

Layers = tuple[Any, ...]  # one layer, or several that share an input, in the order of their calls


@dataclass(frozen=True)
class Use:
    """How layers are called, whatever the number of rows. Layers with equal uses are decided together."""

    product: Matmul  # for one row
    device: Any
    linear: bool
    widths: tuple[int, ...]  # N of each layer
    autocast: bool = False
    gradients: tuple[bool, bool] | None = None  # whether the input's and the weight's are needed

    @property
    def dtype(self) -> Any:
        return getattr(torch, self.product.dtype)

    @property
    def joined(self) -> bool:
        return len(self.widths) > 1

    def backward_workloads(self, rows: int) -> list[Matmul]:
        if self.gradients is None:
            return []
        n, k = self.product.n, self.product.k
        x, weight, gradient = (
            stand_in(shape, dtype=self.dtype)
            for shape in ((rows, k), (n, k) if self.linear else (k, n), (rows, n))
        )
        factors = zip(gradient_factors(x, weight, gradient, self.linear), self.gradients, strict=True)
        return [each for (a, b), needed in factors if needed and (each := workload_of(a, b, "", self.device))]


def use_of(layers: Layers, dtype: Any = None) -> Use | None:
    """`dtype` is autocast's. None if no kernel of ours could serve."""
    first, linear = layers[0], is_linear(layers[0])
    device, autocast = first.weight.device, dtype not in (None, first.weight.dtype)
    b = right_factor([each.weight for each in layers], linear).to(dtype or first.weight.dtype)
    product = workload_of(stand_in((1, len(b)), dtype=b.dtype), b, "bias" * (first.bias is not None), device)
    widths = tuple(len(as_linear(each)) for each in layers)
    return Use(product, device, linear, widths, autocast) if product else None


def can_join(layers: Sequence[Any]) -> bool:
    """Whether these weights, laid one after another, are the weight of one wider layer."""
    kinds = {
        (each.weight.shape[1], each.weight.dtype, each.weight.device, each.weight.requires_grad)
        for each in layers
    }
    parameters = [each for layer in layers for each in (layer.weight, layer.bias) if each is not None]
    return (
        len(layers) > 1
        and len(kinds) == 1
        and all(map(is_linear, layers))
        and len({id(each) for each in parameters}) == len(parameters)
        and len({each.bias is None for each in layers}) == 1
        # Each must still start where vector loads can read it alone.
        and all(
            type(each) is torch.nn.Parameter and each.is_contiguous() and each.nbytes % 16 == 0
            for each in parameters
        )
    )


class Survey:
    """For each use, the layers that have it, and how often they were called with each number of rows."""

    def __init__(self) -> None:
        self.layers: dict[Use, dict[Layers, set[int]]] = defaultdict(dict)  # with their own rows
        self.rows: dict[Use, Counter[int]] = defaultdict(Counter)
        self.ran: set[Any] = set()

    def add(self, use: Use, layers: Layers, rows: int) -> None:
        self.layers[use].setdefault(layers, set()).add(rows)
        self.rows[use][rows] += 1


@contextmanager
def hooked(layers: Iterable[Any], before: Callable[..., None], after: Any = None) -> Iterator[None]:
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            if after:
                hooks.enter_context(layer.register_forward_hook(after))
        yield


def survey(example: Example, layers: Iterable[Any]) -> Survey:
    found, uses = Survey(), {}
    # Runs of calls on one tensor that stayed unchanged, each with its rows. Calls on other tensors, such as
    # those of a LoRA adapter, may come between.
    runs: list[tuple[list[Any], int]] = []
    recent: list[tuple[Any, Any, list[Any]]] = []  # the tensor, its values, and the layers of its run
    calls: Counter[Any] = Counter()

    def note(layer: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        x, weight = next(iter((*arguments, *keywords.values()))), layer.weight
        found.ran.add(layer)
        calls[layer] += 1
        casts = torch.is_autocast_enabled(weight.device.type) and weight.dtype != torch.float64
        dtype = torch.get_autocast_dtype(weight.device.type) if casts else None
        if (layer, dtype) not in uses:
            uses[layer, dtype] = use_of((layer,), dtype)
        if (use := uses[layer, dtype]) is None or not plain(x) or not x.numel():
            return
        rows = x.numel() // use.product.k
        if torch.is_grad_enabled() and any(each.requires_grad for each in (x, *layer.parameters())):
            found.add(replace(use, gradients=(x.requires_grad, weight.requires_grad)), (layer,), rows)
            return
        found.add(use, (layer,), rows)
        if use.autocast:  # the casts of the weights do not lie in a row
            return
        for tensor, values, run in recent:
            if tensor is x and can_join([*run, layer]) and torch.equal(values, x):
                run.append(layer)
                return
        runs.append(([layer], rows))
        recent[:] = [(x, x.clone(), runs[-1][0]), *recent[:3]]

    with hooked(layers, note):
        example.prepared()()
    times = Counter(tuple(run) for run, _ in runs)
    for run, rows in runs:
        always = len(run) > 1 and all(calls[layer] == times[tuple(run)] for layer in run)
        if always and (use := use_of(tuple(run))):
            found.add(use, tuple(run), rows)
    return found


def shares(example: Example, layers: Iterable[Any]) -> dict[Any, float]:
    """The fraction of a run that each layer's forward takes."""
    gpu = next((each for each in example.devices if each.type == "cuda"), None)
    starts, ends = defaultdict(list), defaultdict(list)

    def now() -> Any:
        if gpu is None:
            return perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record(torch.cuda.current_stream(gpu))
        return event

    def between(start: Any, end: Any) -> float:
        return float(end - start if gpu is None else start.elapsed_time(end))

    with hooked(
        layers, lambda layer, *_: starts[layer].append(now()), lambda layer, *_: ends[layer].append(now())
    ):
        run = example.prepared()
        start, _, end = now(), run(), now()
    if gpu is not None:
        end.synchronize()
    return {layer: sum(map(between, starts[layer], ends[layer])) / between(start, end) for layer in ends}


def lay_in_a_row(tensors: Sequence[Any]) -> None:
    """Moves parameters into one allocation, one after another.

    Each gets a storage of its own that is a slice of it. So whatever saves, copies or shares a parameter
    sees one whole tensor, as before, and not a view that drags its neighbours along.
    """
    with torch.inference_mode(tensors[0].is_inference()), torch.no_grad():
        whole, start = torch.cat([each.flatten() for each in tensors]).untyped_storage(), 0
        for each in tensors:
            each.data = each.new_empty(0).set_(whole[start : start + each.nbytes], 0, each.shape)
            start += each.nbytes
