"""A search's budget and settings, checked before anything starts."""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from metasched.errors import InputError
from metasched.hardware import usable_cpus
from metasched.integers import whole_number
from metasched.target import Target
from metasched.workload import Matmul, Workload

if TYPE_CHECKING:
    from metasched.spaces import Space
    from metasched.strategies import SearchStrategy

DEFAULT_TRIALS = 64
AUTO, REPLAY_TRACE = "auto", "replay-trace"
# They are listed here so that checking one loads no TVM.
STRATEGY_NAMES = (REPLAY_TRACE, "evolutionary")
MAX_THREADS = 256
LEAST_SECONDS = 0.001  # for a budget that is already spent
_UNITS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "min": 60, "h": 3600}
_LONGEST_SECONDS = 7 * 24 * 3600


def parse_seconds(name: str, value: float | str | None) -> float | None:
    """A number of seconds, or text such as `90s`, `3m` or `1h30m`."""
    if value is None:
        return None
    seconds = math.nan
    if isinstance(value, str):
        part = r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+)\s*(ms|min|s|m|h|$)\s*"
        if re.fullmatch(f"(?:{part})+", text := value.strip().lower()):
            seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, text))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise InputError(
            f"{name} must be a positive duration of at most a week, such as 60s or 3m, not {value!r}"
        )
    return seconds


def race_seconds(kind: str) -> float:
    name = "METASCHED_RACE_TIME"
    return parse_seconds(name, os.environ.get(name) or None) or {"cpu": 2.0, "cuda": 0.5}[kind]


def strategy_name(strategy: object) -> str:
    name = AUTO if strategy is None else str(strategy).strip().lower().replace("_", "-")
    if name not in (AUTO, *STRATEGY_NAMES):
        raise InputError(f"unknown strategy {strategy!r}; use {AUTO}, {' or '.join(STRATEGY_NAMES)}")
    return name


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
        elif evolution_wins(target) and isinstance(workload, Matmul) and not self.own_spaces:
            # Whoever names no strategy and no time gets every trial asked for, and keeps every builder busy.
            guided = Evolutionary() if math.isfinite(self.seconds) else Evolutionary(patience=None)
            return guided, self.trials_per_iter or max(guided.trials_per_iter, builders)
        else:
            strategy = STRATEGIES[REPLAY_TRACE]()
        return strategy, self.trials_per_iter or strategy.trials_per_iter
