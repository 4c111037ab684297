"""Search strategies. They propose candidates and hear the results; they know no builder and no SQL."""

from metasched.strategies.base import Candidate, Observation, Postprocessor, SearchStrategy, TuneContext
from metasched.strategies.evolutionary import Evolutionary
from metasched.strategies.replay_trace import ReplayTrace
from metasched.strategies.windowed import WindowedStrategy

STRATEGIES: dict[str, type[SearchStrategy]] = {each.name: each for each in (ReplayTrace, Evolutionary)}

__all__ = [
    "STRATEGIES",
    "Candidate",
    "Evolutionary",
    "Observation",
    "Postprocessor",
    "ReplayTrace",
    "SearchStrategy",
    "TuneContext",
    "WindowedStrategy",
]
