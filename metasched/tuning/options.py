"""A search's budget and settings, checked before anything starts."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from metasched.baselines import baselines_of, library_version
from metasched.durations import parse_seconds
from metasched.errors import InputError
from metasched.hardware import MAX_THREADS, usable_cpus
from metasched.integers import round_up, whole_number
from metasched.measure.race import race_seconds
from metasched.records import Race, Timing
from metasched.target import Target
from metasched.workload import Workload, kind_part

if TYPE_CHECKING:
    from metasched.spaces import Space
    from metasched.strategies import SearchStrategy

DEFAULT_TRIALS = 64
AUTO, REPLAY_TRACE = "auto", "replay-trace"
# They are listed here so that checking one loads no TVM.
STRATEGY_NAMES = (REPLAY_TRACE, "evolutionary")
LEAST_SECONDS = 0.001  # for a budget that is already spent


def strategy_name(strategy: object) -> str:
    name = AUTO if strategy is None else str(strategy).strip().lower().replace("_", "-")
    if name not in (AUTO, *STRATEGY_NAMES):
        raise InputError(f"unknown strategy {strategy!r}; use {AUTO}, {' or '.join(STRATEGY_NAMES)}")
    return name


def _one_of(name: str, value: object, choices: Sequence[str]) -> str | None:
    word = None if value is None else str(value).strip().lower().replace("_", "-")
    if word is not None and word not in choices:
        raise InputError(f"unknown {name} {value!r}; use {' or '.join(choices)}")
    return word


def evolution_wins(target: Target) -> bool:
    """Where it has a prior. Without one it finds no faster kernels, and takes longer."""
    return target.arch == "sm_90a"


def sampling_threads(threads: int | None) -> int:
    return min(usable_cpus(), 8) if threads is None else whole_number("threads", threads, most=MAX_THREADS)


@dataclass(frozen=True)
class SearchOptions:
    strategy: "str | SearchStrategy | None"
    trials: int  # in all, stored ones included
    seed: int
    seconds: float
    trials_per_iter: int | None
    threads: int
    spaces: "list[Space] | None"
    timing: str = Timing.IN_CONTEXT
    baseline: str | None = None  # None keeps that of the stored race
    race_again: bool = False
    longest_race: float = math.inf  # seconds

    @classmethod
    def checked(
        cls,
        strategy: "str | SearchStrategy | None" = None,
        trials: int | None = None,
        seed: int = 0,
        *,
        time: float | str | None = None,
        trials_per_iter: int | None = None,
        threads: int | None = None,
        spaces: "Iterable[str | Space] | None" = None,
        timing: str | None = None,
        baseline: str | None = None,
        race_again: bool | None = False,
        race_time: float | str | None = None,
    ) -> "SearchOptions":
        seconds, chosen = parse_seconds("time", time), None
        race_seconds("cpu")  # a bad value must not wait for the end of the search
        if trials is None:
            trials = DEFAULT_TRIALS if seconds is None else 2**62
        if trials_per_iter is not None:
            whole_number("trials_per_iter", trials_per_iter, most=4096)
        if spaces is not None:
            from metasched.spaces import select_spaces

            chosen = select_spaces(spaces)
        return cls(
            strategy=strategy_name(strategy) if isinstance(strategy, str) else strategy,
            trials=whole_number("trials", trials),
            seed=whole_number("seed", seed, least=0),
            seconds=seconds or math.inf,
            trials_per_iter=trials_per_iter,
            threads=sampling_threads(threads),
            spaces=chosen,
            timing=_one_of("timing", timing, (Timing.IN_CONTEXT, Timing.BACK_TO_BACK)) or Timing.IN_CONTEXT,
            baseline=_one_of("baseline", baseline, ("numpy", "pytorch")),
            race_again=bool(race_again),
            longest_race=parse_seconds("race_time", race_time) or math.inf,
        )

    def __post_init__(self) -> None:
        if (self.baseline, self.timing) == ("pytorch", Timing.BACK_TO_BACK):
            raise InputError("PyTorch is raced only in context; leave out timing or baseline")

    def special_cases(self, workload: Workload) -> tuple[Workload, ...]:
        """The spaces that a user names may have no kernel for them."""
        return workload.special_cases if self.spaces is None else ()

    def timing_for(self, workload: Workload, target: Target, stored: Callable[[], Race | None]) -> Timing:
        """A GPU's library is the same with PyTorch and without."""
        if self.timing == Timing.BACK_TO_BACK or self.baseline == "numpy" or target.kind != "cpu":
            return Timing(self.timing)
        kept = (
            self.baseline is None and (race := stored()) is not None and race.timing is Timing.AMONG_PYTORCH
        )
        installed = (kept or self.baseline) and library_version(target, like="PyTorch")
        if self.baseline and not installed:
            raise InputError(
                "baseline pytorch needs PyTorch; install the torch extra: pip install '.[torch]'"
            )
        return (
            Timing.AMONG_PYTORCH
            if installed and baselines_of(workload).pytorch_call(workload)
            else Timing.IN_CONTEXT
        )

    @property
    def own_spaces(self) -> "dict[str, Space]":
        """The user's, as opposed to those built in."""
        if self.spaces is None:
            return {}
        from metasched.spaces import SPACES

        return {space.name: space for space in self.spaces if space.name not in SPACES}

    def strategy_for(
        self, workload: Workload, target: Target, builders: int = 1
    ) -> "tuple[SearchStrategy, int]":
        """A new strategy, and the candidates in each of its batches."""
        from metasched.strategies import STRATEGIES, Evolutionary, SearchStrategy

        if isinstance(self.strategy, SearchStrategy):
            strategy = self.strategy.clone()
        elif (name := strategy_name(self.strategy)) != AUTO:
            strategy = STRATEGIES[name]()
        elif (
            evolution_wins(target) and kind_part(workload.kind, "features").HAS_PRIOR and not self.own_spaces
        ):
            # Whoever names no strategy and no time gets every trial asked for, and keeps every builder busy.
            if math.isinf(self.seconds):
                return Evolutionary(patience=None), self.trials_per_iter or max(
                    Evolutionary.trials_per_iter, builders
                )
            # Against the clock, no builder may idle while the last few of a batch are built.
            return Evolutionary(), self.trials_per_iter or round_up(Evolutionary.trials_per_iter, builders)
        else:
            strategy = STRATEGIES[REPLAY_TRACE]()
        return strategy, self.trials_per_iter or strategy.trials_per_iter
