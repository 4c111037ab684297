"""transformers' `experts_implementation="metasched"`. What no kernel serves runs transformers' own code."""

import functools
import logging
import sys
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from typing import Any

import torch

from metasched.dispatch.selection import silenced
from metasched.dispatch.torch_product import plain
from metasched.errors import summary
from metasched.hardware import resolve_target
from metasched.kinds.grouped.library import TorchLibrary
from metasched.runtime import torch_state
from metasched.runtime.kernel import Kernel
from metasched.runtime.source import KernelSource, change_listeners
from metasched.sources.choosing import Part, parts_of
from metasched.sources.loading import load_part
from metasched.sources.opening import open_source
from metasched.workload import Experts
from metasched.workload.experts import CLAMPED, Gate
from metasched.workload.routing import UNIFORM

NAME = "metasched"
SETTINGS = "_metasched_experts"  # on a module that `optimize` has changed
_REGISTRY = "transformers.integrations.moe"
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

log = logging.getLogger("metasched")
_warned: set[Any] = set()


@dataclass(frozen=True)
class Settings:
    db: str | None
    earlier: str | None  # the implementation that the model had, which runs what no kernel serves


def is_experts(module: Any) -> bool:
    """transformers gives these to every module whose implementation can be chosen."""
    return all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed", "config"))


def _gate_of(module: Any) -> tuple[str, bool] | None:
    """The activation, and whether gate and up alternate. A model may define any gate, so ours are tried."""
    sizes = torch.logspace(-2, 6, 64, dtype=torch.float64, device="cpu")
    values = torch.cat([-sizes, sizes])
    g, up = (each.flatten()[None] for each in torch.meshgrid(values, values[::9], indexing="ij"))
    names = ["silu", "gelu", "gelu_tanh"]
    if hasattr(module, "alpha") and hasattr(module, "limit"):
        names.append(f"{CLAMPED}({float(module.alpha)},{float(module.limit)})")
    for interleaved in (False, True):
        theirs = module._apply_gate(
            torch.stack([g, up], -1).flatten(1) if interleaved else torch.cat([g, up], 1)
        )
        for name in names:
            if torch.allclose(theirs, TorchLibrary().gated(Gate.parse(name), g, up), 1e-6, 1e-6):
                return name, interleaved
    return None


_layer = functools.lru_cache(maxsize=256)(Experts)


def layer_of(module: Any, top_k: int) -> Experts | str:
    """The module as a workload of one token, or why no kernel computes it."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return "these experts have no gate, or have a norm of their own"
    gate_up, down = module.gate_up_proj, module.down_proj
    if not plain(gate_up, down) or gate_up.dtype not in _KERNEL_DTYPES or down.dtype != gate_up.dtype:
        return "these experts' weights are not plain float32, bfloat16 or float16 tensors"
    if not gate_up.is_cpu:
        return f"there are no kernels for experts on {gate_up.device.type} yet"
    if not (gate_up.is_contiguous() and down.is_contiguous()):
        return "these experts' weights are not contiguous"
    defined_by = (
        type(getattr(module, "act_fn", None)),
        getattr(module, "alpha", 0),
        getattr(module, "limit", 0),
    )
    if vars(module).get("_metasched_gate", (None,))[0] != defined_by:
        try:
            gate = _gate_of(module)
        except (RuntimeError, TypeError, ValueError):  # it has weights of its own, say
            gate = None
        vars(module)["_metasched_gate"] = defined_by, gate
    if (gate := module._metasched_gate[1]) is None:
        return "no kernel has these experts' gate"
    experts, hidden, inner = (down.mT if module.is_transposed else down).shape
    if top_k > experts:
        return "this device holds fewer experts than a token goes to"
    layout = "nn" if module.is_transposed else "nt"
    return _layer(
        1,
        hidden,
        inner,
        experts,
        top_k,
        down.dtype,
        gate[0],
        layout=layout,
        interleaved=gate[1],
        bias=module.has_bias,
    )


class _Stored:
    """What a source holds for one layer, at any number of tokens and whatever routing it was timed on."""

    def __init__(self, layer: Experts, db: str | None) -> None:
        self.parts: list[Part] = []
        self._kernels: dict[int, Kernel | None] = {}
        try:
            self._source: KernelSource = open_source(db)
            found = self._source.find(target := resolve_target("cpu"), kind=layer.kind)
        except Exception as error:
            _warn_once(
                summary(error), f"no tuned experts are used until metasched.refresh(): {summary(error)}"
            )
            return
        for tuned in found:
            stored: Any = tuned.best.workload
            if replace(stored.at(1), routing=UNIFORM) == layer:
                parts = parts_of(tuned, target, own_library=True)
                self.parts += [replace(each, rows=each.rows or stored.rows) for each in parts]
        self.parts.sort(key=lambda each: len(each.record.workload.rows or ()))

    def part(self, tokens: int) -> Part | None:
        return next((each for each in self.parts if tokens in (each.rows or ())), None)

    def kernel(self, part: Part) -> Kernel | None:
        """None where the library won, or the kernel cannot be loaded."""
        if part.call:
            return None
        if (key := part.record.id) not in self._kernels:
            try:
                self._kernels[key] = load_part(self._source, part, resolve_target("cpu"))
            except Exception as error:
                log.warning("the kernel for %s cannot be used: %s", part.record.workload, summary(error))
                self._kernels[key] = None
        return self._kernels[key]


stored_for = functools.lru_cache(maxsize=256)(_Stored)
change_listeners.append(stored_for.cache_clear)


def _warn_once(key: Any, message: str) -> None:
    if key not in _warned and not silenced.get():
        _warned.add(key)
        log.warning("%s", message)


def _tuned(module: Any, x: Any, ids: Any, weights: Any, settings: Settings | None) -> Any:
    """The result; or why there is none; or None where that is nothing to tell."""
    if isinstance(layer := layer_of(module, ids.shape[-1]), str):
        return layer
    biases = {
        f"{name}_bias": getattr(module, f"{name}_proj_bias") for name in ("gate_up", "down") * layer.bias
    }
    inputs = x, module.gate_up_proj, module.down_proj, ids, weights
    if torch.is_grad_enabled() and any(each.requires_grad for each in (*inputs, *biases.values())):
        return "the experts' kernels have no gradients; use torch.no_grad() for inference"
    if not plain(x, ids, weights, *biases.values()) or torch_state.transformed() or torch_state.intercepted():
        return "PyTorch is tracing or transforming these experts"
    alike = all(each.dtype == inputs[1].dtype for each in (x, *biases.values()))
    if not alike or weights.dtype not in _KERNEL_DTYPES or torch.is_autocast_enabled("cpu"):
        return "the experts' kernels take one dtype, and no autocast"
    stored = stored_for(layer, settings.db if settings else None)
    if x.ndim == 2 and (part := stored.part(len(x))):
        kernel = stored.kernel(part)
        return kernel and kernel(*inputs, **biases)
    if len(x) and not settings:  # `optimize` has reported what it tuned
        wanted = layer.at(len(x))
        remedy = (
            f'metasched.tune(metasched.{wanted!r}, "cpu", baseline="pytorch"), or metasched.torch.optimize'
        )
        _warn_once(layer, f"{wanted} is not tuned, so transformers' own experts run it; run {remedy}")
    return None


def forward(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    inputs, settings = (hidden_states, top_k_index, top_k_weights), getattr(module, SETTINGS, None)
    if not (torch.compiler.is_compiling() or torch_state.jit_tracing()):
        result = _tuned(module, *inputs, settings)
        if isinstance(result, str):
            _warn_once(result, f"transformers' own experts run in place of tuned kernels: {result}")
        elif result is not None:
            return result
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    if settings and settings.earlier == "eager":
        return type(module).forward.__wrapped__(module, *inputs)
    default = "auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"
    own = settings.earlier if settings and settings.earlier not in (None, NAME) else default
    return ALL_EXPERTS_FUNCTIONS[own](module, *inputs)


def _register(registry: Any) -> None:
    registry.ALL_EXPERTS_FUNCTIONS.register(NAME, forward)


class _RegisterOnImport:
    """transformers takes seconds to import, so we wait until the program imports it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == _REGISTRY else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                _register(module)

            spec.loader.exec_module = execute_and_register
        return spec


if _REGISTRY in sys.modules:
    _register(sys.modules[_REGISTRY])
else:
    sys.meta_path.insert(0, _RegisterOnImport())
