"""The sampling instructions of a trace that TVM's rules made, as decisions by name."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from metasched.records import Decisions

_KINDS: dict[str, Literal["tile", "choice", "location"]] = {
    "SamplePerfectTile": "tile",
    "SampleCategorical": "choice",
    "SampleComputeLocation": "location",
}
# A choice is named after the annotation that it feeds. The others are numbers of threads.
_CHOICES = {"meta_schedule.unroll_explicit": "unroll", "meta_schedule.cooperative_fetch": "fetch_vector"}


@dataclass(frozen=True)
class Sampled:
    """A tile has a decision for each level, outermost first, and they multiply to its loop's extent.

    A location is a loop of the block's consumer; -1 leaves the block where it is, and -2 inlines it.
    """

    kind: Literal["tile", "choice", "location"]
    names: tuple[str, ...]
    instruction: Any

    @property
    def options(self) -> list[int]:
        """Of a choice."""
        return [int(value) for value in self.instruction.attrs[0]]

    @property
    def most_innermost(self) -> int | None:
        """Of a tile."""
        return limit if (limit := int(self.instruction.attrs[1])) > 0 else None

    def decision(self, decisions: Decisions) -> Any:
        """In TVM's form."""
        values = [decisions[name] for name in self.names]
        if self.kind == "tile":
            return values
        return self.options.index(values[0]) if self.kind == "choice" else values[0]

    def named(self, decision: Any) -> Iterator[tuple[str, int]]:
        if self.kind == "choice":
            decision = self.options[int(decision)]
        return zip(self.names, map(int, decision if self.kind == "tile" else [decision]), strict=True)


def sampling_instructions(trace: Any) -> list[Any]:
    scheduling = itertools.takewhile(lambda step: step.kind.name != "EnterPostproc", trace.insts)
    return [step for step in scheduling if step.kind.name in _KINDS]


def name_samples(trace: Any) -> tuple[Sampled, ...]:
    annotations = [step for step in trace.insts if step.kind.name == "Annotate"]
    counts, found = Counter[str](), []
    for step in sampling_instructions(trace):
        kind = _KINDS[step.kind.name]
        word: str = kind
        if kind == "choice":
            fed = (str(note.attrs[0]) for note in annotations if step.outputs[0].same_as(note.inputs[1]))
            word = _CHOICES.get(next(fed, ""), "threads")
        name = f"{word}{counts[word]}"
        counts[word] += 1
        levels = tuple(f"{name}_{level}" for level in range(len(step.outputs)))
        found.append(Sampled(kind, levels if kind == "tile" else (name,), step))
    return tuple(found)


def read_samples(samples: Sequence[Sampled], trace: Any) -> dict[str, int]:
    """From a replay of the trace that `samples` belong to."""
    pairs = zip(samples, sampling_instructions(trace), strict=True)
    return {name: value for each, step in pairs for name, value in each.named(trace.get_decision(step))}
