"""Times calls with the host's clock."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from metasched.records import Timing
from metasched.target import Target

# Threads that share their cores wait for each other, and a call can then take a thousand times as long as
# when the calls were counted. So a sample looks at the clock this often, and ends once it is far too long.
_LOOKS, _LONGEST_IN_SAMPLES = 64, 4
# PyTorch gives each thread at least this many elements, so fewer would leave some of its threads asleep.
_ELEMENTS_A_THREAD = 1 << 15

Call = Callable[[], object]


def spacer_for(timing: Timing, target: Target) -> Call | None:
    """Somebody else's operator, to run before each timed call."""
    if timing is Timing.AMONG_PYTORCH:
        import torch

        torch.set_num_threads(target.cores)
        return partial(torch.zeros(2 * _ELEMENTS_A_THREAD * target.cores).add_, 1)
    import numpy as np

    values = np.zeros(4096, np.float32)
    return partial(np.add, values, 1, values) if timing is Timing.IN_CONTEXT else None


class CoreHandover:
    """Our threads and BLAS's spin after a call, and would take cores from the other's."""

    _last_user: type | None = None

    def give_to(self, user: type) -> None:
        if user is not self._last_user:
            for _ in range(100):
                used = time.process_time()
                time.sleep(0.01)
                if time.process_time() - used < 0.002:
                    break
        self._last_user = user


class CpuTimer:
    """`calls` are taken in turn. A `spacer` runs before each, and is not timed."""

    screen_seconds, race_seconds = 0.005, 0.015  # the length of a sample

    def __init__(
        self,
        calls: Sequence[Call],
        sample_seconds: float,
        claim_cores: Callable[[], None],
        spacer: Call | None = None,
        method: str = "",
    ) -> None:
        self._turns, self._claim_cores, self._spacer = itertools.cycle(calls), claim_cores, spacer
        self._longest, self.method = _LONGEST_IN_SAMPLES * sample_seconds, method
        claim_cores()
        _, once = self._run(1)
        self._calls = math.ceil(
            sample_seconds / (min(once, self._run(1)[1]) if once < sample_seconds else once)
        )

    def _run(self, calls: int) -> tuple[float, float]:
        """The seconds of a call, without its spacer and with it."""
        clock, spacer, done, inside, elapsed = time.perf_counter, self._spacer, 0, 0.0, 0.0
        between_looks = 1 if spacer else max(1, calls // _LOOKS)
        start = clock()
        while done < calls and elapsed < self._longest:
            if spacer:
                spacer()
            turns = list(itertools.islice(self._turns, between_looks))
            before = clock()
            for call in turns:
                call()
            after = clock()
            done, inside, elapsed = done + between_looks, inside + after - before, after - start
        return inside / done, elapsed / done

    def sample(self) -> float:
        self._claim_cores()
        if self._calls > 1:
            self._run(self._calls // 4 + 1)  # wakes the threads
        return self._run(self._calls)[0]

    def cold_sample(self) -> None:
        return None

    def close(self) -> None:
        del self._turns
