"""What the built-in spaces of a function share."""

from abc import abstractmethod
from typing import Any

import tvm

from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch, Space
from metasched.target import Target
from metasched.workload import Function

# What every supported GPU grants a block, without the opt-in that only dynamic shared memory has.
_GPU_LIMITS = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 << 10}


def tvm_target(target: Target) -> Any:
    if target.kind == "cuda":
        return tvm.target.Target({"kind": "cuda", "arch": target.arch, **_GPU_LIMITS})
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    return tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": target.cores})


class FunctionSpace(Space):
    """By default it builds records, and offers a search nothing."""

    takes = Function

    @abstractmethod
    def replay(self, workload: Function, target: Target, decisions: Decisions) -> Any:
        """The finished schedule. Raises `BuildError` if the decisions give none."""

    def share(self, workload: Any, target: Target) -> float:
        return 0.0

    def sketches(self, workload: Any, target: Target) -> list[Sketch]:
        return []

    def lower(self, workload: Any, target: Target, decisions: Decisions, name: str) -> Program:
        return Program({name: self.replay(workload, target, decisions).mod["main"]})
