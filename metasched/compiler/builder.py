"""What a builder process does."""

from typing import Any

from metasched.compiler.cuda import compile_for_gpu
from metasched.compiler.function import compile_function
from metasched.compiler.llvm import compile_for_cpu
from metasched.errors import BuildError
from metasched.records import Decisions
from metasched.runtime.artifact import Artifact
from metasched.spaces import SPACES, Space
from metasched.target import Target
from metasched.workload import Function


class Builder:
    def build(self, workload: Any, target: Target, space: str | Space, decisions: Decisions) -> Artifact:
        """A kernel depends on its named decisions alone, so a record builds as its candidate did."""
        if isinstance(space, str):
            if space not in SPACES:
                raise BuildError(
                    f"the space {space!r} is not built in; pass it in spaces=, or upgrade metasched"
                )
            space = SPACES[space]
        if not issubclass(type(workload), space.takes):
            raise BuildError(f"the space {space.name!r} has no kernels for {workload}")
        program = space.program(workload, target, decisions)
        if isinstance(workload, Function):
            return compile_function(program, workload, target)
        return compile_for_cpu(program, target) if target.kind == "cpu" else compile_for_gpu(program, target)
