"""The built-in spaces of every kind, by name."""

import functools
from collections.abc import Iterable

from metasched.errors import InputError
from metasched.spaces.base import Space
from metasched.workload import KINDS, kind_part


@functools.cache
def built_in_spaces() -> dict[str, Space]:
    return {space.name: space for kind in KINDS for space in kind_part(kind, "spaces").SPACES}


def select_spaces(spaces: Iterable[str | Space] | None) -> list[Space]:
    """Built-in spaces by name and a user's as objects; None stands for all that are built in."""
    chosen, built_in = {}, built_in_spaces()
    for space in built_in if spaces is None else [spaces] if isinstance(spaces, str) else spaces:
        if not isinstance(space, Space):
            if space not in built_in:
                raise InputError(f"unknown space {space!r}; use one of {', '.join(built_in)}")
            space = built_in[space]
        elif space.name in built_in and type(space) is not type(built_in[space.name]):
            raise InputError(f"the name {space.name!r} belongs to a built-in space; give yours another")
        chosen[space.name] = space
    return list(chosen.values())
