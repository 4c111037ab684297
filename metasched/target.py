"""The device that a kernel is for, as a plain value."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, Self

from metasched.errors import TargetError


@dataclass(frozen=True)
class Target:
    """Records are keyed on kind, model, architecture and cores. The rest guides the spaces."""

    kind: Literal["cpu", "cuda"]
    model: str
    arch: str  # `sm_90a`, or a CPU's instruction set
    cores: int  # a CPU's threads in use, or a GPU's multiprocessors
    cache_bytes: int = field(default=0, compare=False)  # L2: the GPU's, or one CPU core's
    shared_bytes: int = field(default=0, compare=False)  # GPU: the most that one block may ask for
    vector_bytes: int = field(default=0, compare=False)  # CPU
    vector_registers: int = field(default=0, compare=False)  # CPU
    index: int = field(default=0, compare=False)  # which GPU of this machine

    def __str__(self) -> str:
        if self.kind == "cpu":
            return f"cpu: {self.model} ({self.arch}, {self.cores} thread{'s' * (self.cores > 1)})"
        return f"cuda: {self.model} ({self.arch})"

    @property
    def sm(self) -> int:
        """A GPU's compute capability, as 90 for `sm_90a`; 0 for a CPU."""
        return int(re.sub(r"\D", "", self.arch)) if self.kind == "cuda" else 0

    def identity(self) -> dict[str, Any]:
        return {"kind": self.kind, "model": self.model, "arch": self.arch, "cores": self.cores}

    def describe(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "index"}

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> Self:
        return cls(**{item.name: description[item.name] for item in fields(cls) if item.name in description})


# A typical card of each architecture: multiprocessors, L2 in MiB, shared memory a block in KiB.
_TYPICAL_GPUS = {
    "sm_75": (40, 4, 64),
    "sm_80": (108, 40, 163),
    "sm_86": (82, 6, 99),
    "sm_89": (128, 72, 99),
    "sm_90": (132, 50, 227),
    "sm_90a": (132, 50, 227),
    "sm_100": (148, 126, 227),
    "sm_120": (170, 96, 99),
}


def generic_gpu(arch: str) -> Target:
    """A target to sample and compile for, with no such GPU at hand."""
    if arch not in _TYPICAL_GPUS:
        raise TargetError(f"unknown GPU architecture {arch!r}; use one of {', '.join(_TYPICAL_GPUS)}")
    cores, cache, shared = _TYPICAL_GPUS[arch]
    return Target("cuda", "generic", arch, cores, cache_bytes=cache << 20, shared_bytes=shared << 10)
