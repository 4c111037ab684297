"""Random search: replays a design space's trace with fresh decisions."""

import itertools
import random
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

from tvm import s_tir

from metasched.integers import whole_number
from metasched.kinds.function.ir_json import private_copy
from metasched.records import Measurement, kernel_key
from metasched.spaces.base import DesignSpace
from metasched.strategies.base import Candidate, TuneContext, passes
from metasched.strategies.windowed import WindowedStrategy

_MAX_TVM_SEED = 2**31 - 1
# Up to this many combinations are listed, which tells exactly when none is left.
_COUNTABLE = 4096


@dataclass
class _Slot:
    """Its draws depend on the seed and its number alone, so not on which thread makes them."""

    random: random.Random
    attempts: int = 0
    rejected: set[str] = field(default_factory=set)


class ReplayTrace(WindowedStrategy):
    name = "replay-trace"

    def __init__(self, max_fail_count: int = 100) -> None:
        super().__init__()
        self.max_fail_count = whole_number("max_fail_count", max_fail_count)

    def start(self, context: TuneContext) -> None:
        self._sampler = Sampler(context, self.max_fail_count)

    def propose(self, slots: Sequence[int], known: set[str]) -> list[Candidate] | None:
        return self._sampler.fill(slots, known)

    def learn(self, candidates: Sequence[Candidate], results: Sequence[Measurement]) -> None:
        self._sampler.settle()

    def clone(self) -> Self:
        return type(self)(self.max_fail_count)


class Sampler:
    """Fills slots with random candidates, on the context's threads."""

    def __init__(self, context: TuneContext, max_fail_count: int) -> None:
        self.context, self.max_fail_count = context, max_fail_count
        self._impossible: set[str] = set()
        self._rejected: set[str] = set()
        designs = context.design_spaces
        self._undecided = [s_tir.Trace(design.trace.insts, {}) for design in designs]
        self._cumulative_weights = list(itertools.accumulate(design.weight for design in designs))
        self._cumulative_sizes = list(itertools.accumulate(design.size for design in designs))
        self._all_keys: set[str] | None = None
        if self._cumulative_sizes[-1] <= _COUNTABLE:
            self._all_keys = {
                kernel_key(design.space.name, decisions)
                for design in designs
                for decisions in design.sketch.all_decisions()
            }
        self._modules: list[Any] = []

    def settle(self) -> None:
        """Takes note of the last batch's rejections. Until then, asking again gives the same batch."""
        self._impossible |= self._rejected

    def fill(self, numbers: Sequence[int], known: set[str]) -> list[Candidate] | None:
        """None if no kernel is left, where that can be counted."""
        spent = known | self._impossible
        if self._all_keys is not None and not (numbers := numbers[: len(self._all_keys - spent)]):
            return None
        slots = [_Slot(random.Random(f"{self.context.seed}/{number}")) for number in numbers]
        drawn: list[Candidate | None] = [None] * len(slots)
        # Threads that shared a module would contend for its reference counts.
        while len(self._modules) < max(1, min(self.context.threads, len(slots))):
            self._modules.append(private_copy(self.context.module))
        unclaimed, stop = iter(range(len(slots))), threading.Event()

        def work(module: Any) -> None:
            while not stop.is_set() and (index := next(unclaimed, None)) is not None:
                drawn[index] = self._draw(slots[index], module, spent, stop)

        with ThreadPoolExecutor(len(self._modules), thread_name_prefix="metasched-sample") as threads:
            try:
                list(threads.map(work, self._modules[: len(slots)]))
            finally:
                stop.set()

        # The earlier slot keeps a kernel that two of them drew, and the later one draws on.
        candidates, taken = [], set(spent)
        for slot, candidate in zip(slots, drawn, strict=True):
            if candidate and candidate.key in taken:
                candidate = self._draw(slot, self._modules[0], taken, threading.Event())
            self._rejected |= slot.rejected
            if candidate:
                candidates.append(candidate)
                taken.add(candidate.key)
        return candidates

    def _draw(self, slot: _Slot, module: Any, taken: set[str], stop: threading.Event) -> Candidate | None:
        while slot.attempts < self.max_fail_count and not stop.is_set():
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
            candidate = Candidate(design.space, design.decisions_of(schedule), schedule)
            if candidate.key in taken:
                continue
            if passes(self.context.postprocessors, candidate):
                return candidate
            slot.rejected.add(candidate.key)
        return None

    def _pick(self, chance: random.Random, evenly: bool) -> tuple[DesignSpace, Any]:
        weights = self._cumulative_sizes if evenly else self._cumulative_weights
        (index,) = chance.choices(range(len(weights)), cum_weights=weights)
        design = self.context.design_spaces[index]
        return design, design.decided_evenly(chance) if evenly else self._undecided[index]
