"""Random search: replays a design space's trace with fresh decisions."""

import itertools
import random
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

import tvm
from tvm import s_tir

from metasched.errors import InputError, LifecycleError
from metasched.integers import whole_number
from metasched.records import Measurement, kernel_key
from metasched.spaces.base import DesignSpace, read_decisions
from metasched.strategies.base import Candidate, SearchStrategy, TuneContext

_MAX_TVM_SEED = 2**31 - 1
# Up to this many combinations are listed, which tells exactly when none is left.
_COUNTABLE = 4096


@dataclass
class _Slot:
    """Its draws depend on the seed and its number alone, so not on which thread makes them."""

    random: random.Random
    attempts: int = 0
    rejected: set[str] = field(default_factory=set)


@dataclass
class _Search:
    max_trials: int
    trials_per_iter: int
    first_slot: int
    spent: set[str]  # keys that are measured, stored or impossible
    start: int = 0
    awaiting_results: bool = False

    @property
    def window(self) -> range:
        return range(self.start, min(self.start + self.trials_per_iter, self.max_trials))


class ReplayTrace(SearchStrategy):
    name = "replay-trace"

    def __init__(self, max_fail_count: int = 100) -> None:
        self.max_fail_count = whole_number("max_fail_count", max_fail_count)
        self._sampler: _Sampler | None = None
        self._search: _Search | None = None

    @property
    def window(self) -> range:
        """The slots [start, end) that the next batch fills."""
        return self._running("window")[1].window

    def initialize(self, context: TuneContext) -> None:
        if self._search is not None:
            raise LifecycleError("initialize was called during a search; call post_tuning first")
        self._sampler = _Sampler(context, self.max_fail_count)

    def pre_tuning(
        self, max_trials: int, trials_per_iter: int, known: Collection[str] = (), first_slot: int = 0
    ) -> None:
        if self._sampler is None:
            raise LifecycleError("pre_tuning was called before initialize")
        if self._search is not None:
            raise LifecycleError("pre_tuning was called twice; call post_tuning in between")
        sizes = (
            whole_number("max_trials", max_trials, least=0),
            whole_number("trials_per_iter", trials_per_iter),
        )
        self._search = _Search(*sizes, first_slot, set(known))

    def generate_measure_candidates(self) -> list[Candidate] | None:
        sampler, search = self._running("generate_measure_candidates")
        untried = sampler.untried(search.spent)
        if not search.window or untried == 0:
            return None
        search.awaiting_results = True
        return sampler.fill([search.first_slot + slot for slot in search.window[:untried]], search.spent)

    def notify_runner_results(self, candidates: Sequence[Candidate], results: Sequence[Measurement]) -> None:
        sampler, search = self._running("notify_runner_results")
        if not search.awaiting_results:
            raise LifecycleError("notify_runner_results was called before generate_measure_candidates")
        if len(candidates) != len(results):
            raise InputError(f"{len(results)} results were given for {len(candidates)} candidates")
        search.spent |= {candidate.key for candidate in candidates} | sampler.rejected
        search.start += search.trials_per_iter
        search.awaiting_results = False

    def post_tuning(self) -> None:
        self._running("post_tuning")
        self._search = None

    def clone(self) -> Self:
        return type(self)(self.max_fail_count)

    def _running(self, method: str) -> tuple["_Sampler", _Search]:
        if self._sampler is None or self._search is None:
            raise LifecycleError(f"{method} was called before pre_tuning, or after post_tuning")
        return self._sampler, self._search


class _Sampler:
    def __init__(self, context: TuneContext, max_fail_count: int) -> None:
        self.context, self.max_fail_count = context, max_fail_count
        self.rejected: set[str] = set()
        designs = context.design_spaces
        self._undecided = [s_tir.Trace(design.trace.insts, {}) for design in designs]
        self._cumulative_weights = list(itertools.accumulate(design.weight for design in designs))
        self._cumulative_sizes = list(itertools.accumulate(design.sketch.size for design in designs))
        self._all_keys: set[str] | None = None
        if self._cumulative_sizes[-1] <= _COUNTABLE:
            self._all_keys = {
                kernel_key(design.space.name, decisions)
                for design in designs
                for decisions in design.sketch.all_decisions()
            }
        # Threads that shared a module would contend for its reference counts.
        saved = tvm.ir.save_json(context.module)
        self._modules = [tvm.ir.load_json(saved) for _ in range(context.threads)]

    def untried(self, spent: set[str]) -> int | None:
        """How many kernels are left, where they can be counted."""
        return None if self._all_keys is None else len(self._all_keys - spent)

    def fill(self, numbers: Sequence[int], spent: set[str]) -> list[Candidate]:
        slots = [_Slot(random.Random(f"{self.context.seed}/{number}")) for number in numbers]
        drawn: list[Candidate | None] = [None] * len(slots)
        unclaimed, stop = iter(range(len(slots))), threading.Event()

        def work(module: Any) -> None:
            while not stop.is_set() and (index := next(unclaimed, None)) is not None:
                drawn[index] = self._draw(slots[index], module, spent)

        with ThreadPoolExecutor(len(self._modules), thread_name_prefix="metasched-sample") as threads:
            try:
                list(threads.map(work, self._modules[: len(slots)]))
            finally:
                stop.set()

        # The earlier slot keeps a kernel that two of them drew, and the later one draws on.
        candidates, taken = [], set(spent)
        for slot, candidate in zip(slots, drawn, strict=True):
            if candidate and candidate.key in taken:
                candidate = self._draw(slot, self._modules[0], taken)
            self.rejected |= slot.rejected
            if candidate:
                candidates.append(candidate)
                taken.add(candidate.key)
        return candidates

    def _draw(self, slot: _Slot, module: Any, taken: set[str]) -> Candidate | None:
        while slot.attempts < self.max_fail_count:
            slot.attempts += 1
            # A slot that keeps failing has run out of likely kernels, and takes any.
            design, trace = self._pick(slot.random, evenly=slot.attempts > max(1, self.max_fail_count // 4))
            # TVM's first draws from neighbouring seeds are alike, so its seed is itself drawn.
            schedule = s_tir.Schedule(
                module, seed=slot.random.randint(1, _MAX_TVM_SEED), error_render_level="none"
            )
            try:
                trace.apply_to_schedule(schedule, remove_postproc=True)
            except (RuntimeError, ValueError):
                continue  # a primitive cannot apply with these decisions
            candidate = Candidate(design.space, read_decisions(schedule), schedule)
            if candidate.key in taken:
                continue
            schedule.enter_postproc()
            if all(_passes(postprocessor, candidate) for postprocessor in self.context.postprocessors):
                return candidate
            slot.rejected.add(candidate.key)
        return None

    def _pick(self, chance: random.Random, evenly: bool) -> tuple[DesignSpace, Any]:
        weights = self._cumulative_sizes if evenly else self._cumulative_weights
        (index,) = chance.choices(range(len(weights)), cum_weights=weights)
        design, trace = self.context.design_spaces[index], self._undecided[index]
        if evenly:
            # A sketch's choices are the first instructions of its trace.
            pairs = zip(trace.insts, design.sketch.choices.values(), strict=False)
            trace = s_tir.Trace(trace.insts, {step: chance.randrange(len(values)) for step, values in pairs})
        return design, trace


def _passes(postprocessor: Any, candidate: Candidate) -> bool:
    try:
        return bool(postprocessor(candidate))
    except (RuntimeError, ValueError):
        return False  # as in TVM, whose postprocessors raise on a schedule that they cannot handle
