"""Design spaces: the families of kernels that a search draws from. Importing this loads TVM."""

from collections.abc import Iterable

from metasched.errors import InputError
from metasched.kinds.matmul.spaces.async_copy import AsyncFma, AsyncMma
from metasched.kinds.matmul.spaces.cpu_dot import CpuDot
from metasched.kinds.matmul.spaces.cpu_packed import CpuPacked
from metasched.kinds.matmul.spaces.cuda_cores import CudaCores
from metasched.kinds.matmul.spaces.gemv import Gemv
from metasched.kinds.matmul.spaces.hopper import Hopper
from metasched.kinds.matmul.tir import matmul_module
from metasched.spaces.base import DesignSpace, Program, Sketch, Space, module_of, trace_spaces
from metasched.spaces.rules import Recorded, Rules, Unscheduled

SPACES: dict[str, Space] = {
    space.name: space
    for space in (
        *(Hopper(), AsyncMma(), AsyncFma(), Gemv(), CudaCores(), CpuPacked(), CpuDot()),
        *(Rules(), Recorded(), Unscheduled()),  # of TIR functions
    )
}


def select_spaces(spaces: Iterable[str | Space] | None) -> list[Space]:
    """Built-in spaces by name and a user's as objects; None stands for all that are built in."""
    chosen = {}
    for space in SPACES if spaces is None else [spaces] if isinstance(spaces, str) else spaces:
        if not isinstance(space, Space):
            if space not in SPACES:
                raise InputError(f"unknown space {space!r}; use one of {', '.join(SPACES)}")
            space = SPACES[space]
        elif space.name in SPACES and type(space) is not type(SPACES[space.name]):
            raise InputError(f"the name {space.name!r} belongs to a built-in space; give yours another")
        chosen[space.name] = space
    return list(chosen.values())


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
