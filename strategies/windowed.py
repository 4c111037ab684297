"""The lifecycle and the window of slots, which leave a strategy only its own idea to write."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from metasched.errors import InputError, LifecycleError
from metasched.integers import whole_number
from metasched.records import Measurement
from metasched.strategies.base import Candidate, SearchStrategy, TuneContext


@dataclass
class _Search:
    max_trials: int
    trials_per_iter: int
    first_slot: int
    known: set[str]
    start: int = 0
    awaiting_results: bool = False

    @property
    def window(self) -> range:
        return range(self.start, min(self.start + self.trials_per_iter, self.max_trials))


class WindowedStrategy(SearchStrategy):
    """Subclasses write `start`, `propose`, `learn` and `clone`."""

    def __init__(self) -> None:
        self._initialized = False
        self._search: _Search | None = None

    @abstractmethod
    def start(self, context: TuneContext) -> None: ...

    @abstractmethod
    def propose(self, slots: Sequence[int], known: set[str]) -> list[Candidate] | None:
        """At most one candidate a slot, none with a key in `known`; None to end the search."""

    @abstractmethod
    def learn(self, candidates: Sequence[Candidate], results: Sequence[Measurement]) -> None: ...

    @property
    def window(self) -> range:
        """The slots [start, end) that the next batch fills."""
        return self._running("window").window

    def initialize(self, context: TuneContext) -> None:
        if self._search is not None:
            raise LifecycleError("initialize was called during a search; call post_tuning first")
        self.start(context)
        self._initialized = True

    def pre_tuning(
        self, max_trials: int, trials_per_iter: int, known: Collection[str] = (), first_slot: int = 0
    ) -> None:
        if not self._initialized:
            raise LifecycleError("pre_tuning was called before initialize")
        if self._search is not None:
            raise LifecycleError("pre_tuning was called twice; call post_tuning in between")
        budget = whole_number("max_trials", max_trials, least=0)
        self._search = _Search(
            budget, whole_number("trials_per_iter", trials_per_iter), first_slot, set(known)
        )

    def generate_measure_candidates(self) -> list[Candidate] | None:
        search = self._running("generate_measure_candidates")
        slots = [search.first_slot + slot for slot in search.window]
        candidates = self.propose(slots, search.known) if slots else None
        search.awaiting_results = candidates is not None
        return candidates

    def notify_runner_results(self, candidates: Sequence[Candidate], results: Sequence[Measurement]) -> None:
        search = self._running("notify_runner_results")
        if not search.awaiting_results:
            raise LifecycleError("notify_runner_results was called before generate_measure_candidates")
        if len(candidates) != len(results):
            raise InputError(f"{len(results)} results were given for {len(candidates)} candidates")
        self.learn(candidates, results)
        search.known |= {candidate.key for candidate in candidates}
        search.start += search.trials_per_iter
        search.awaiting_results = False

    def post_tuning(self) -> None:
        self._running("post_tuning")
        self._search = None

    def _running(self, method: str) -> _Search:
        if self._search is None:
            raise LifecycleError(f"{method} was called before pre_tuning, or after post_tuning")
        return self._search
