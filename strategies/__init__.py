"""Search strategies. They propose candidates and hear the results; they know no builder and no SQL."""

from metasched.strategies.base import Candidate, Postprocessor, SearchStrategy, TuneContext
from metasched.strategies.replay_trace import ReplayTrace

STRATEGIES: dict[str, type[SearchStrategy]] = {ReplayTrace.name: ReplayTrace}

__all__ = ["STRATEGIES", "Candidate", "Postprocessor", "ReplayTrace", "SearchStrategy", "TuneContext"]
