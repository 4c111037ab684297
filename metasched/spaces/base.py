"""What a design space is, and how its choices become a trace."""

import inspect
import itertools
import json
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from tvm import s_tir

from metasched.errors import BuildError
from metasched.records import Decisions, kernel_key
from metasched.runtime.artifact import Artifact, TensorMap
from metasched.target import Target
from metasched.workload import Matmul, Workload, kind_part

_ANNOTATION_PREFIX = "metasched."
# Stands for the size of a design space whose kernels cannot be listed.
UNCOUNTED = 1 << 20
# Checking their arguments' types would take a third of the time in which a workload's spaces are traced.
_annotate, _sample = map(inspect.unwrap, (s_tir.Schedule.annotate, s_tir.Schedule.sample_categorical))


class Tir(Protocol):
    """The `tir` module of a kind."""

    def module_of(self, workload: Workload) -> Any:
        """The module on which its spaces are traced."""

    def replay(self, workload: Workload, trace_json: str) -> Any:
        """A schedule of that module, after a stored trace. TVM interprets the JSON; no Python runs."""

    def compile_program(self, program: "Program", workload: Workload, target: Target) -> Artifact: ...


def tir_of(workload: Workload) -> Tir:
    found: Tir = kind_part(workload.kind, "tir")
    return found


def module_of(workload: Any) -> Any:
    """The module on which a workload's spaces are traced."""
    return tir_of(workload).module_of(workload)


@dataclass(frozen=True)
class Sketch:
    """One structure of kernel. A trace cannot branch, so each sketch becomes a trace of its own."""

    fixed: Decisions
    choices: Mapping[str, Mapping[int, float]] = field(default_factory=dict)  # name -> value -> weight
    weight: float = 1.0

    @property
    def size(self) -> int:
        return math.prod(map(len, self.choices.values()))

    def all_decisions(self) -> Iterator[Decisions]:
        for values in itertools.product(*self.choices.values()):
            yield {**self.fixed, **dict(zip(self.choices, values, strict=True))}


@dataclass(frozen=True)
class Program:
    """TIR functions ready to compile, in launch order.

    Parameters are bound by name: to an operand, to `workspace`, or to one of `tensor_maps`.
    """

    functions: Mapping[str, Any]
    pipeline: str = "s_tir"
    tensor_maps: Mapping[str, TensorMap] = field(default_factory=dict)
    workspace_bytes: int = 0


class Space(ABC):
    """A family of kernels. It holds no state, and threads share it."""

    name: ClassVar[str]
    takes: ClassVar[type[Workload]] = Matmul  # the kind of workload that its methods are given
    quantized: ClassVar[bool] = False  # it takes quantised workloads, and no others
    fuses: ClassVar[tuple[str, ...]] = ()  # which of "norm" and "gate" its kernels can compute
    # For a decision added after a release: the value that gives the kernel of older records.
    defaults: ClassVar[Decisions] = {}

    def suits(self, workload: Workload) -> bool:
        """Whether the workload is of the kind that it takes."""
        same_kind = isinstance(workload, self.takes) and workload.quantized == self.quantized
        return same_kind and all(each in self.fuses for each in workload.fusions)

    @abstractmethod
    def share(self, workload: Matmul, target: Target) -> float:
        """Its weight among the spaces when sampling; 0 where it does not apply."""

    @abstractmethod
    def sketches(self, workload: Matmul, target: Target) -> list[Sketch]:
        """No two combinations of decisions may give the same kernel."""

    def designs(self, workload: Matmul, target: Target) -> "list[DesignSpace]":
        """Its sketches as traces, with weights that add up to its share."""
        share = self.share(workload, target)
        sketches = self.sketches(workload, target) if share > 0 else []
        total = sum(sketch.weight for sketch in sketches)
        return [
            DesignSpace(self, each, _trace_sketch(self, each, workload, target), share * each.weight / total)
            for each in sketches
        ]

    def reject(self, workload: Matmul, target: Target, decisions: Decisions) -> str | None:
        """Why these decisions are impossible, if they are. Called before any compile."""
        return None

    def schedule(self, sch: Any, workload: Matmul, target: Target, values: Mapping[str, Any]) -> None:  # noqa: B027
        """Applies primitives. Fixed decisions are ints; sampled ones may be random variables."""

    def postprocess(self, sch: Any, workload: Matmul, target: Target) -> bool:
        """Finishes a candidate's schedule, and says whether to keep it."""
        return True

    @abstractmethod
    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program: ...

    def features(self, workload: Matmul, target: Target, decisions: Decisions) -> dict[str, float]:
        """What a kernel means for its hardware, so that the cost model carries over between shapes.

        `estimate` is special: the logarithm of an estimated time, which the model then only corrects.
        """
        return {}

    def kernel_name(self, workload: Workload, decisions: Decisions) -> str:
        return f"{workload.name}_{self.name}_{kernel_key(self.name, decisions)[:6]}"

    def program(self, workload: Any, target: Target, decisions: Decisions) -> Program:
        """The kernel of a candidate or of a stored record."""
        complete = {**self.defaults, **decisions}
        if reason := self.reject(workload, target, complete):
            raise BuildError(f"the {self.name} space rejects these decisions: {reason}")
        return self.lower(workload, target, complete, self.kernel_name(workload, decisions))

    def scheduled(self, workload: Matmul, target: Target, decisions: Decisions) -> Any:
        """The workload's function after `schedule`, for a space whose trace is the schedule."""
        sch = s_tir.Schedule(module_of(workload), error_render_level="fast")
        self.schedule(sch, workload, target, decisions)
        return sch.mod["main"]


@dataclass(frozen=True)
class DesignSpace:
    """A sketch of a space, traced on the workload's module."""

    space: Space
    sketch: Sketch
    trace: Any
    weight: float

    @property
    def size(self) -> int:
        return self.sketch.size

    def decisions_of(self, sch: Any) -> Decisions:
        """Those of a replay of this trace."""
        return read_decisions(sch)

    def decided(self, decisions: Decisions) -> Any:
        """The trace with these decisions."""
        return self._with(list(values).index(decisions[name]) for name, values in self.sketch.choices.items())

    def decided_evenly(self, chance: random.Random) -> Any:
        """The trace with decisions drawn without regard to their weights."""
        return self._with(chance.randrange(len(values)) for values in self.sketch.choices.values())

    def _with(self, positions: Iterable[int]) -> Any:
        # A sketch's choices are the first instructions of its trace.
        return s_tir.Trace(self.trace.insts, dict(zip(self.trace.insts, positions, strict=False)))


def trace_spaces(spaces: Iterable[Space], workload: Any, target: Target) -> list[DesignSpace]:
    suited = (space for space in spaces if space.suits(workload))
    return [design for space in suited for design in space.designs(workload, target)]


def _trace_sketch(space: Space, sketch: Sketch, workload: Matmul, target: Target) -> Any:
    sch = s_tir.Schedule(module_of(workload), seed=1)
    values: dict[str, Any] = dict(sketch.fixed)
    for name, weights in sketch.choices.items():
        total = sum(weights.values())
        probabilities = [weight / total for weight in weights.values()]
        values[name] = _sample(sch, list(weights), probabilities, decision=0)
    space.schedule(sch, workload, target, values)
    # Last: once only the root has been copied, TVM takes the loops below for its own and edits them in place.
    root = sch.get_sblock("root")
    for name, value in values.items():
        _annotate(sch, root, _ANNOTATION_PREFIX + name, value)
    return sch.trace


def read_decisions(sch: Any) -> Decisions:
    """The decisions that a replayed trace left on the root block, by name."""
    notes = sch.mod["main"].body.block.annotations
    return {
        str(name).removeprefix(_ANNOTATION_PREFIX): int(value)
        for name, value in sorted(notes.items())
        if str(name).startswith(_ANNOTATION_PREFIX)
    }


def trace_to_json(trace: Any) -> str:
    return json.dumps(trace.as_json(), default=lambda constant: constant.value, separators=(",", ":"))


def trace_as_python(workload: Workload, trace_json: str) -> str:
    """A stored trace as schedule calls, for reading."""
    return "\n".join(tir_of(workload).replay(workload, trace_json).trace.as_python())
