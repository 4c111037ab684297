"""The part of `optimize` for RMSNorm: finds the modules that are one, and races them as single calls."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

import torch

from metasched.torch.changes import tolerance_if
from metasched.torch.examples import Example
from metasched.torch.norm_layers import Traced, convert_norm, is_plain_call, revert_norm
from metasched.torch.reports import Report
from metasched.torch.survey import hooked
from metasched.torch.timing import Comparison, compare
from metasched.torch.verdict import RACE_SECONDS, outputs_differ

# On a CPU, PyTorch's operator takes the same steps as a module does, and the race would only use up time.
_DEVICES = ("cuda",)
_SHARE_FOR_THE_RACE = 0.1  # of the time that is left


@dataclass(frozen=True)
class Norms:
    """Those that were changed, and what that did to the example."""

    names: tuple[str, ...] = ()
    race: Comparison | None = None
    difference: float = 0.0

    def added_to(self, report: Report) -> Report:
        """The later stages found the model with these changes made."""
        if self.race is None:
            return report
        return replace(
            report,
            norms=self.names,
            seconds_before=self.race.before,
            speedup=self.race.speedup * (report.speedup or 1),
            difference=self.difference + (report.difference or 0),
        )


def optimize_norms(model: Any, example: Example | None, deadline: float) -> Norms:
    """Without an example to time, every norm is the model's own again."""
    for module in model.modules():
        revert_norm(module)
    if example is None or not (candidates := [each for each in model.modules() if _may_be_a_norm(each)]):
        return Norms()
    with example.preserving():
        if not (found := _norms_among(candidates, example)):
            return Norms()

        def switch(on: bool) -> Example:
            for module, traced in found.items():
                convert_norm(module, traced) if on else revert_norm(module)
            return example

        narrow = any(each.dtype.itemsize == 2 for each in found.values())
        error = outputs_differ(switch(False).outputs(), switch(True).outputs(), narrow)
        if error <= tolerance_if(narrow):
            sides = (lambda: switch(False).seconds()), (lambda: switch(True).seconds())
            patience = _SHARE_FOR_THE_RACE * (deadline - monotonic())
            race = compare(*sides, min(RACE_SECONDS, patience), patience)
            if race.at_least > 1:
                switch(True)
                names = tuple(name for name, each in model.named_modules() if each in found)
                return Norms(names, race, error)
        switch(False)
    return Norms()


def _may_be_a_norm(module: Any) -> bool:
    alone = not any(module.children()) and not list(module.buffers()) and "forward" not in vars(module)
    kinds = ((each.ndim, each.device.type in _DEVICES) for each in module.parameters())
    return alone and list(kinds) == [(1, True)]


def _norms_among(modules: Sequence[Any], example: Example) -> dict[Any, Traced]:
    shapes: dict[Any, Any] = {}

    def note(module: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        if len(arguments) == 1 and not keywords and is_plain_call(arguments[0], next(module.parameters())):
            shapes.setdefault(module, arguments[0].shape)

    with hooked(modules, note):
        example.prepared()()
    return {module: traced for module, shape in shapes.items() if (traced := _traced(module, shape))}


def _traced(module: Any, shape: Sequence[int]) -> Traced | None:
    """None unless its `forward` is an RMSNorm and nothing more, whose epsilon is one of its attributes."""
    from torch.fx.experimental.proxy_tensor import make_fx

    from metasched.torch.inductor.calls import CAST
    from metasched.torch.inductor.norms import epsilon_of_graph

    ((name, weight),) = module.named_parameters()

    def forward(x: Any, stand_in: Any) -> Any:
        (probe := copy.copy(module))._parameters = {name: stand_in}
        return probe.forward(x)

    casts = {torch.ops.aten._to_copy.default: lambda x, dtype: CAST(x, dtype)}
    try:
        with torch.no_grad():
            graph = make_fx(forward, casts, "fake")(weight.new_empty(shape), weight.detach()).graph
    except Exception:  # it looks at values, or does something else that no norm does
        return None
    epsilon = epsilon_of_graph(graph)
    names = [each for each, value in vars(module).items() if isinstance(value, float) and value == epsilon]
    return Traced(name, names[0], len(shape), weight.dtype, module.training) if len(names) == 1 else None
