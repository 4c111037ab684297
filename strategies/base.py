"""The interface between the tuning loop and a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.records import Decisions, Measurement, kernel_key
from metasched.spaces import DesignSpace, Space, module_of, select_spaces, trace_spaces
from metasched.target import Target
from metasched.workload import as_workload


@dataclass(frozen=True)
class Candidate:
    space: Space
    decisions: Decisions
    schedule: Any = field(compare=False, repr=False)  # the replayed `tvm.s_tir.Schedule`, with its trace

    @cached_property
    def key(self) -> str:
        return kernel_key(self.space.name, self.decisions)


# Returns whether to keep the candidate. Sampling threads call it at the same time.
Postprocessor = Callable[[Candidate], bool]


@dataclass(frozen=True)
class Observation:
    """A trial, as far as a strategy cares; `seconds` is None for one that failed."""

    workload: Any  # of the kind that the space takes
    space: Space
    decisions: Decisions
    seconds: float | None


def passes(postprocessors: Iterable[Postprocessor], candidate: Candidate) -> bool:
    candidate.schedule.enter_postproc()
    try:
        return all(postprocessor(candidate) for postprocessor in postprocessors)
    except (RuntimeError, ValueError):
        return False  # as in TVM, whose postprocessors raise on a schedule that they cannot handle


@dataclass(frozen=True)
class TuneContext:
    module: Any
    design_spaces: Sequence[DesignSpace]
    postprocessors: Sequence[Postprocessor] = ()
    threads: int = 1
    seed: int = 0
    # For strategies that learn. The history holds earlier trials on this target, of this workload and others.
    workload: Any = None
    target: Target | None = None
    history: Sequence[Observation] = ()

    def __post_init__(self) -> None:
        whole_number("threads", self.threads)
        whole_number("seed", self.seed, least=0)
        if not self.design_spaces:
            raise InputError("a search needs at least one design space")

    @classmethod
    def create(
        cls,
        workload: Any,
        target: Target,
        spaces: Iterable[str | Space] | None = None,
        threads: int = 1,
        seed: int = 0,
    ) -> Self:
        """With every space that applies, unless some are named, and the spaces' own postprocessing.

        `workload` may also be a PrimFunc.
        """
        workload, chosen = as_workload(workload), select_spaces(spaces)
        if not (designs := trace_spaces(chosen, workload, target)):
            names = ", ".join(each.name for each in chosen if spaces or each.suits(workload))
            raise InputError(f"no kernel for {workload} on {target} in the spaces {names}")

        def obeys_hardware(candidate: Candidate) -> bool:
            return candidate.space.reject(workload, target, candidate.decisions) is None

        def finishes(candidate: Candidate) -> bool:
            return candidate.space.postprocess(candidate.schedule, workload, target)

        return cls(module_of(workload), designs, [obeys_hardware, finishes], threads, seed, workload, target)


class SearchStrategy(ABC):
    """Calls come in this order, and any other raises `LifecycleError`:

    initialize, (pre_tuning, (generate_measure_candidates, notify_runner_results)*, post_tuning)*
    """

    name: ClassVar[str]
    trials_per_iter: ClassVar[int] = 64  # unless the user says otherwise
    learns: ClassVar[bool] = False  # whether to load the context's history for it
    converged = False  # set when it stops because more trials are unlikely to help

    @abstractmethod
    def initialize(self, context: TuneContext) -> None: ...

    @abstractmethod
    def pre_tuning(
        self, max_trials: int, trials_per_iter: int, known: Collection[str] = (), first_slot: int = 0
    ) -> None:
        """`known` holds the keys of kernels never to propose; `first_slot` counts the slots used before."""

    @abstractmethod
    def generate_measure_candidates(self) -> list[Candidate] | None:
        """The next batch, which may be short or empty; None once the budget or the space is spent."""

    @abstractmethod
    def notify_runner_results(
        self, candidates: Sequence[Candidate], results: Sequence[Measurement]
    ) -> None: ...

    @abstractmethod
    def post_tuning(self) -> None: ...

    @abstractmethod
    def clone(self) -> Self:
        """The same settings, with no context and no state."""
