"""Design spaces: the families of kernels that a search draws from. Importing this loads TVM."""

from typing import Any

from metasched.spaces.base import DesignSpace, Program, Sketch, Space, module_of, trace_spaces
from metasched.spaces.registry import built_in_spaces, select_spaces
from metasched.workload import Matmul

__all__ = [
    "SPACES",
    "DesignSpace",
    "Program",
    "Sketch",
    "Space",
    "matmul_module",
    "module_of",
    "select_spaces",
    "trace_spaces",
]

SPACES: dict[str, Space]


def __getattr__(name: str) -> Any:
    """The kinds' spaces are made of this package, so they cannot be listed while it is being imported."""
    if name != "SPACES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return built_in_spaces()


def matmul_module(workload: Matmul) -> Any:
    return module_of(workload)
