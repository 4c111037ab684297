"""A search's budget and settings, checked before anything starts."""

import math
import re
from dataclasses import dataclass

from metasched.errors import InputError
from metasched.hardware import usable_cpus
from metasched.integers import whole_number

DEFAULT_TRIALS = 64
DEFAULT_TRIALS_PER_ITER = 64
STRATEGY_NAMES = ("replay-trace",)  # the default first; listed here so that checking one loads no TVM
MAX_THREADS = 256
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


def strategy_name(strategy: object) -> str:
    name = STRATEGY_NAMES[0] if strategy is None else str(strategy).strip().lower().replace("_", "-")
    if name not in STRATEGY_NAMES:
        raise InputError(f"unknown strategy {strategy!r}; use {' or '.join(STRATEGY_NAMES)}")
    return name


def sampling_threads(threads: int | None) -> int:
    return min(usable_cpus(), 8) if threads is None else whole_number("threads", threads, most=MAX_THREADS)


@dataclass(frozen=True)
class SearchOptions:
    trials: int  # in all, stored ones included
    seconds: float
    trials_per_iter: int
    threads: int
    seed: int

    @classmethod
    def checked(
        cls,
        trials: int | None,
        time: float | str | None,
        trials_per_iter: int,
        threads: int | None,
        seed: int,
    ) -> "SearchOptions":
        seconds = parse_seconds("time", time)
        if trials is None:
            trials = DEFAULT_TRIALS if seconds is None else 2**62
        return cls(
            trials=whole_number("trials", trials),
            seconds=seconds or math.inf,
            trials_per_iter=whole_number("trials_per_iter", trials_per_iter, most=4096),
            threads=sampling_threads(threads),
            seed=whole_number("seed", seed, least=0),
        )
