"""Hands a graph to Inductor together with our pass, and tells Inductor's caches what the pass depends on."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.utils._python_dispatch import _disable_current_modes

from metasched.digests import digest
from metasched.dispatch import refresh
from metasched.dispatch.recording import recordings
from metasched.dispatch.torch_product import plain
from metasched.errors import InputError, summary
from metasched.hardware import resolve_target
from metasched.sources.opening import open_source
from metasched.torch.fused_op import fused
from metasched.torch.inductor.attention import rewrite_attention
from metasched.torch.inductor.attention_ways import FOR_DECODING
from metasched.torch.inductor.cache_updates import gather_positions
from metasched.torch.inductor.calls import Successors, outer_products_as_pointwise, rewrite
from metasched.torch.inductor.choosing import Settings, chosen_calls
from metasched.torch.inductor.experts import replace_experts, replace_grouped_products
from metasched.torch.inductor.packed import fuse_packed_layers
from metasched.torch.layer_tuning import DB_TAG
from metasched.torch.searching import check_options, lasting_location

_HOOK = "post_grad_custom_pre_pass"  # it sees the forward and the backward graph, in ATen's operators
_LEAST_VERSION = (2, 11)

log = logging.getLogger("metasched")
_last_seen: dict[tuple[Any, ...], str] = {}


@dataclass(frozen=True, eq=False)
class ReplaceProducts(CustomGraphPass):  # type: ignore[misc]
    settings: Settings
    successors: Successors
    records: str | None  # a digest of what the source holds; None keeps the graph out of the caches
    earlier: tuple[Any, ...] = ()  # the user's own passes

    def __call__(self, graph: Any) -> None:
        for each in self.earlier:
            each(graph)
        outer_products_as_pointwise(graph)
        # Inductor traces with fake tensors, and our races need real ones.
        with _disable_current_modes(), torch.no_grad():
            fuse_packed_layers(graph, self.settings, self.successors.in_graph(graph))
            replace_grouped_products(graph, self.settings)
            calls = chosen_calls(graph, self.settings, self.successors)
        search = json.dumps(dict(self.settings.search)) if self.settings.autotune else None
        rewrite(graph, calls, self.settings.db, search)
        gather_positions(graph)

    def uuid(self) -> Any:
        others = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.earlier]
        if self.records is None or None in others:
            return None
        code = get_hash_for_files(tuple(map(str, sorted(Path(__file__).parents[1].rglob("*.py")))))
        return digest([repr(each) for each in (code, self.settings, self.successors, self.records, others)])


def compile_graph(module: Any, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if torch.__version__ < _LEAST_VERSION:
        raise InputError(f'backend="metasched" needs PyTorch 2.11 or later, and this is {torch.__version__}')
    rest = {name.replace("-", "_"): value for name, value in options.items()}
    db, autotune, mode = rest.pop("db", None), rest.pop("autotune", False), rest.pop("mode", None)
    search: dict[str, Any] = {name: rest.pop(name) for name in ("time", "trials") if name in rest}
    if unknown := sorted(rest.keys() - config.get_config_copy().keys()):
        raise InputError(
            f"unknown option {', '.join(unknown)}; use db, autotune, time, trials, mode, or one of Inductor's"
        )
    if autotune not in (False, True):
        raise InputError(f"autotune is True or False, not {autotune!r}")
    if search:
        check_options(search)
    named = [*_plain_products_again(module), *(getattr(each, DB_TAG, None) for each in inputs)]
    settings = Settings(lasting_location(db or next(filter(None, named), None)), bool(autotune), search)
    patches = {**(torch._inductor.list_mode_options(mode) if mode else {}), **rest}
    earlier = patches.get(_HOOK, getattr(config, _HOOK)) or ()
    devices = sorted({str(each.device) for each in inputs if isinstance(each, torch.Tensor)})
    records = _digest_of_records(settings.db, devices)
    with _disable_current_modes():
        replace_experts(module, inputs, settings)
    patches[_HOOK] = ReplaceProducts(
        settings,
        Successors.among(
            [each if isinstance(each, torch.Tensor) and plain(each) else None for each in inputs]
        ),
        # A graph from the cache would skip the search, and show a recording nothing.
        None if autotune or recordings else records,
        tuple(earlier) if isinstance(earlier, list | tuple) else (earlier,),
    )
    if rewrite_attention(module):
        patches = FOR_DECODING | patches
    return torch._inductor.compile(module, inputs, patches)


def _plain_products_again(module: Any) -> list[str | None]:
    """Turns what optimised layers call back into PyTorch's products. Returns the layers' databases."""
    named = []
    for part in (each for each in module.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in part.graph.find_nodes(op="call_function", target=fused):
            a, weights, linear, epilogue, operands, db, _, *fusion = node.args
            if fusion or node.kwargs or len(weights) > 1 or epilogue not in ("", "bias"):
                continue
            named.append(db)
            if linear:
                node.target, node.args = torch.nn.functional.linear, (a, *weights, *operands)
            else:
                node.target, node.args = torch.addmm if operands else torch.mm, (*operands, a, *weights)
        part.recompile()
    return named


def _digest_of_records(db: str | None, devices: Sequence[str]) -> str | None:
    """Read anew for each graph, since another process may have tuned."""
    try:
        source = open_source(db)
        found = [
            repr((device, each.best.workload, each.best.space, each.best.decisions, each.race))
            for device in devices
            if device.startswith(("cpu", "cuda"))
            for kind in ("matmul", "grouped", "experts")
            for each in source.find(resolve_target(device), kind=kind)
        ]
    except Exception as error:  # dispatch warns of it, and the graph gets PyTorch's products
        log.debug("the records cannot be read: %s", summary(error))
        return None
    records = digest(sorted(found))
    if _last_seen.get(key := (db, *devices)) != records:
        _last_seen[key] = records
        refresh()  # the pass must not choose from older records than the cache's key stands for
    return records
