"""What a cluster's nodes offer, as plain values, and the choice of a target among their devices."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from metasched.errors import TargetError
from metasched.target import Target


@dataclass(frozen=True)
class Facts:
    """What a node says of itself."""

    cpu: Target
    gpus: tuple[Target, ...]
    memory_bytes: Mapping[Target, int]
    compiles_cuda: bool
    software: Mapping[str, str]  # must equal the driver's, whose versions the records name


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    cpus: float  # as Ray counts them
    gpus: int
    facts: Facts

    @property
    def devices(self) -> list[Target]:
        """Ray picks which GPU of a node an actor gets, so they count only if all are of one model."""
        alike = len(set(self.facts.gpus)) == 1 and self.facts.compiles_cuda
        return [*[self.facts.cpu] * (self.cpus >= 1), *self.facts.gpus[: self.gpus * alike]]

    @property
    def unusable_gpus(self) -> str | None:
        """Why the GPUs that Ray counts here are not among `devices`."""
        if not self.gpus or any(device.kind == "cuda" for device in self.devices):
            return None
        if len(set(self.facts.gpus)) > 1:
            return "its GPUs differ; start a node for each model, with CUDA_VISIBLE_DEVICES"
        return "its GPUs cannot be used; run `metasched doctor` there"

    def builds_for(self, target: Target) -> bool:
        """LLVM compiles for the CPU that it runs on, and NVRTC for any GPU."""
        return self.cpus >= 1 and (
            self.facts.cpu == target if target.kind == "cpu" else self.facts.compiles_cuda
        )


def choose_target(asked: str | Target, nodes: Sequence[Node], notes: Iterable[str] = ()) -> Target:
    """Several matches are an error, or a resumed run could go on with another model."""
    offered = list(dict.fromkeys(device for node in nodes for device in node.devices))
    matches = _matches(asked, offered)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise TargetError(f"{asked!r} matches several of the cluster's devices; name one: {_list(matches)}")
    reasons = "".join(f". {note}" for note in notes)
    raise TargetError(f"the cluster has no device for {str(asked)!r}; it has {_list(offered)}{reasons}")


def _matches(asked: str | Target, offered: list[Target]) -> list[Target]:
    if isinstance(asked, Target):
        return [device for device in offered if device == asked]
    name = str(asked).strip().lower()
    if not name or re.fullmatch("cuda:[0-9]+", name):
        raise TargetError(
            f"on a cluster, a target is auto, cpu, cuda or part of a model's name, not {asked!r}"
        )
    if name == "auto":
        return [device for device in offered if device.kind == "cuda"] or offered
    if name in ("cpu", "cuda"):
        return [device for device in offered if device.kind == name]
    # An exact name wins, because `NVIDIA A10` is also part of `NVIDIA A100`.
    exact = [each for each in offered if name in (each.model.lower(), f"{each.kind}:{each.arch}")]
    return exact or [device for device in offered if name in str(device).lower()]


def _list(devices: list[Target]) -> str:
    return "; ".join(sorted(map(str, devices))) or "none"
