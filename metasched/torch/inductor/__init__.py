"""`torch.compile(model, backend="metasched")`: Inductor, with a pass that puts our kernels in its graphs.

Inductor takes seconds to import, so the modules here are imported only when something is compiled.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any


def backend(
    module: Any, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    """The options are `db`, `autotune`, its `time` and `trials`, `mode`, and any of Inductor's own."""
    from metasched.torch.inductor.compiling import compile_graph

    return compile_graph(module, inputs, {"mode": mode, **(options or {})})


def _reset() -> None:
    """`torch.compiler.reset` calls this, and expects CUDA graphs to be dropped as Inductor's are."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


backend.reset = _reset  # type: ignore[attr-defined]
