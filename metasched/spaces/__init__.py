"""Design spaces: the families of kernels that a search draws from. Importing this loads TVM."""

from collections.abc import Iterable

from metasched.errors import InputError
from metasched.spaces.async_copy import AsyncFma, AsyncMma
from metasched.spaces.base import DesignSpace, Program, Sketch, Space, module_of, trace_spaces
from metasched.spaces.cpu_dot import CpuDot
from metasched.spaces.cpu_packed import CpuPacked
from metasched.spaces.cuda_cores import CudaCores
from metasched.spaces.gemv import Gemv
from metasched.spaces.hopper import Hopper
from metasched.spaces.matmul_tir import matmul_module
from metasched.spaces.rules import Recorded, Rules, Unscheduled

SPACES: dict[str, Space] = {
    space.name: space
    for space in (Hopper(), AsyncMma(), AsyncFma(), Gemv(), CudaCores(), CpuPacked(), CpuDot())
}
FUNCTION_SPACES: dict[str, Space] = {space.name: space for space in (Rules(), Recorded(), Unscheduled())}


def built_in_spaces() -> dict[str, Space]:
    return SPACES | FUNCTION_SPACES


def select_spaces(spaces: Iterable[str | Space] | None) -> list[Space]:
    """Built-in spaces by name and a user's as objects; None stands for all that are built in."""
    chosen, built_in = {}, built_in_spaces()
    for space in built_in if spaces is None else [spaces] if isinstance(spaces, str) else spaces:
        if not isinstance(space, Space):
            if space not in built_in:
                raise InputError(f"unknown space {space!r}; use one of {', '.join([*SPACES, Rules.name])}")
            space = built_in[space]
        elif space.name in built_in and type(space) is not type(built_in[space.name]):
            raise InputError(f"the name {space.name!r} belongs to a built-in space; give yours another")
        chosen[space.name] = space
    return list(chosen.values())


__all__ = [
    "FUNCTION_SPACES",
    "SPACES",
    "DesignSpace",
    "Program",
    "Sketch",
    "Space",
    "built_in_spaces",
    "matmul_module",
    "module_of",
    "select_spaces",
    "trace_spaces",
]
