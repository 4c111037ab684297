"""transformers' `experts_implementation="metasched"`. What no kernel serves runs transformers' own code."""

import functools
import gc
import operator
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from typing import Any
from weakref import WeakValueDictionary

import torch

from metasched.dispatch.selection import warn_once
from metasched.dispatch.torch_product import plain
from metasched.kinds.grouped.library import clamp_of, gate_of
from metasched.runtime import torch_state
from metasched.torch.expert_ops import Stored, described, experts, stored_for, within
from metasched.workload import Experts

NAME = "metasched"
SETTINGS = "_metasched_experts"  # on a module that `optimize` has changed
_REGISTRY = "transformers.integrations.moe"
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_modules = WeakValueDictionary[int, Any]()  # by the id of their `down_proj`


@dataclass(frozen=True)
class Settings:
    db: str | None
    earlier: str | None  # the implementation that the model had, which runs what no kernel serves


def is_experts(module: Any) -> bool:
    """transformers gives these to every module whose implementation can be chosen."""
    marked = all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed", "config"))
    return marked and hasattr(module, "down_proj")


_layer = functools.lru_cache(maxsize=256)(Experts)


def inputs_of(module: Any) -> list[Any]:
    """Its two weights, and then their biases if it has any. Only experts with a gate have these names."""
    biases = [module.gate_up_proj_bias, module.down_proj_bias] if module.has_bias else []
    return [module.gate_up_proj, module.down_proj, *biases]


def _gate_settings(module: Any) -> tuple[Any, ...]:
    activation = type(getattr(module, "act_fn", None)).__name__
    return activation, *clamp_of(module)


def layer_with(module: Any, top_k: int, dtype: Any) -> Experts | str:
    """The module as a workload of one token, or why no kernel computes it. Its weights need no memory."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return "these experts have no gate, or have a norm of their own"
    if vars(module).get("_metasched_gate", (None,))[0] != _gate_settings(module):
        vars(module)["_metasched_gate"] = _gate_settings(module), gate_of(module)
    if (gate := module._metasched_gate[1]) is None:
        return "no kernel has these experts' gate"
    count, hidden, inner = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
    if top_k > count:
        return "this device holds fewer experts than a token goes to"
    details = {
        "layout": "nn" if module.is_transposed else "nt",
        "interleaved": gate[1],
        "bias": module.has_bias,
    }
    return _layer(1, hidden, inner, count, top_k, dtype, gate[0], **details)


def layer_of(module: Any, top_k: int) -> Experts | str:
    """As `layer_with`, for the weights that the module has."""
    weights = inputs_of(module) if module.has_gate else [module.down_proj]
    dtype = weights[0].dtype
    if not plain(*weights) or dtype not in _KERNEL_DTYPES or any(each.dtype != dtype for each in weights):
        return "these experts' weights are not plain float32, bfloat16 or float16 tensors"
    if not all(each.is_contiguous() for each in weights):
        return "these experts' weights are not contiguous"
    return layer_with(module, top_k, dtype)


def _obstacle(module: Any, x: Any, shares: Any) -> str | None:
    """Why no kernel takes this call of a layer that kernels compute. Dynamo can trace it."""
    if torch.is_grad_enabled() and any(each.requires_grad for each in (x, shares, *inputs_of(module))):
        return "the experts' kernels have no gradients; use torch.no_grad() for inference"
    alike = x.dtype == module.down_proj.dtype and shares.dtype in _KERNEL_DTYPES
    if not alike or x.ndim != 2 or torch.is_autocast_enabled(x.device.type):
        return "the experts' kernels take a matrix in their weights' dtype, and no autocast"
    return None


def warn_of_miss(layer: Experts, tokens: int, device: Any, stored: Stored) -> None:
    """That the library won its race is nothing to tell."""
    if tokens and not stored.part(tokens):
        wanted, baseline = layer.at(tokens), ', baseline="pytorch"' * (device.type == "cpu")
        remedy = f'metasched.tune(metasched.{wanted!r}, "{device}"{baseline}), or metasched.torch.optimize'
        message = f"{wanted} is not tuned, so transformers' own experts run it; run {remedy}"
        warn_once((layer,), message, unless_quiet=True)


def _eagerly(module: Any, x: Any, ids: Any, shares: Any, settings: Settings | None) -> Any:
    """The result; or why there is none; or None where that is nothing to tell."""
    if isinstance(layer := layer_of(module, ids.shape[-1]), str):
        return layer
    if obstacle := _obstacle(module, x, shares):
        return obstacle
    if not plain(x, ids, shares) or torch_state.transformed() or torch_state.intercepted():
        return "PyTorch is tracing or transforming these experts"
    stored = stored_for(layer, x.device, settings.db if settings else None)
    if kernel := stored.kernel(len(x)):
        gate_up, down, *biases = inputs_of(module)
        named = dict(zip(("gate_up_bias", "down_bias"), biases, strict=False))
        return kernel(x, gate_up, down, ids.long(), shares.float(), **named)
    if not settings:  # `optimize` has reported what it tuned
        warn_of_miss(layer, len(x), x.device, stored)
    return None


def module_with(weight: Any) -> Any:
    """The experts whose `down_proj` this is, or None. A compiler hands out tensors, and not their modules."""
    if getattr(_modules.get(id(weight)), "down_proj", None) is not weight:
        modules = (each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module))
        _modules.update({id(each.down_proj): each for each in modules if is_experts(each)})
    module = _modules.get(id(weight))
    return module if getattr(module, "down_proj", None) is weight else None


def _served(weight: Any, top_k: int, db: str | None) -> str:
    """The layer as the operator takes it, the gate's settings, and the spans of tokens that are tuned.

    They come as lines of text, which every release of Dynamo takes for a constant. Empty if no kernel serves.
    """
    module = module_with(weight) if plain(weight) else None
    if module is None or isinstance(layer := layer_of(module, top_k), str):
        return ""
    spans = (f"{least} {most}" for least, most in stored_for(layer, weight.device, db).spans())
    return "\n".join([described(layer), *map(str, _gate_settings(module)), *spans])


# Dynamo calls it while it traces. `torch.compiler.assume_constant_result` says so too, but imports Dynamo.
vars(_served)["_dynamo_marked_constant"] = True


def _while_compiling(module: Any, x: Any, ids: Any, shares: Any, settings: Settings | None) -> Any:
    db = settings.db if settings else None
    served = _served(module.down_proj, operator.index(ids.shape[-1]), db)
    if not served or _obstacle(module, x, shares):
        return None
    description, activation, alpha, limit, *spans = served.split("\n")
    # Comparing the gate's settings makes Dynamo watch them, since layers may share one compiled graph.
    if _gate_settings(module) != (activation, float(alpha), float(limit)):
        return None
    if not within(x.shape[0], [[int(end) for end in each.split()] for each in spans]):
        return None
    gate_up, down, *biases = inputs_of(module)
    return experts(x, gate_up, down, ids.long(), shares.float(), biases, description, db)


def forward(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    inputs, settings = (hidden_states, top_k_index, top_k_weights), getattr(module, SETTINGS, None)
    if torch.compiler.is_compiling():
        result = _while_compiling(module, *inputs, settings)
    else:
        result = None if torch_state.jit_tracing() else _eagerly(module, *inputs, settings)
    if isinstance(result, str):
        message = f"transformers' own experts run in place of tuned kernels: {result}"
        warn_once((result,), message, unless_quiet=True)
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
