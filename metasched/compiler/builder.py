"""What a builder process does."""

from typing import Any

from metasched.errors import BuildError
from metasched.records import Decisions
from metasched.runtime.artifact import Artifact
from metasched.spaces import SPACES, Space
from metasched.spaces.base import tir_of
from metasched.target import Target


class Builder:
    def build(self, workload: Any, target: Target, space: str | Space, decisions: Decisions) -> Artifact:
        """A kernel depends on its named decisions alone, so a record builds as its candidate did."""
        if isinstance(space, str):
            if space not in SPACES:
                raise BuildError(
                    f"the space {space!r} is not built in; pass it in spaces=, or upgrade metasched"
                )
            space = SPACES[space]
        if not space.suits(workload):
            raise BuildError(f"the space {space.name!r} has no kernels for {workload}")
        return tir_of(workload).compile_program(space.program(workload, target, decisions), workload, target)
