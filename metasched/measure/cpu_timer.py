"""Times calls with the host's clock."""

import math
import time
from collections.abc import Callable

# Threads that share their cores wait for each other, and a call can then take a thousand times as long as
# when the calls were counted. So a sample looks at the clock this often, and ends once it is far too long.
_LOOKS, _LONGEST_IN_SAMPLES = 64, 4


class CpuTimer:
    screen_seconds, race_seconds = 0.005, 0.015  # the length of a sample

    def __init__(
        self, call: Callable[[], object], sample_seconds: float, claim_cores: Callable[[], None]
    ) -> None:
        self._call, self._claim_cores = call, claim_cores
        self._longest = _LONGEST_IN_SAMPLES * sample_seconds
        claim_cores()
        once = self._run(1)
        self._calls = math.ceil(sample_seconds / (min(once, self._run(1)) if once < sample_seconds else once))

    def _run(self, calls: int) -> float:
        between_looks, done, elapsed = range(max(1, calls // _LOOKS)), 0, 0.0
        start = time.perf_counter()
        while done < calls and elapsed < self._longest:
            for _ in between_looks:
                self._call()
            done, elapsed = done + len(between_looks), time.perf_counter() - start
        return elapsed / done

    def sample(self) -> float:
        self._claim_cores()
        if self._calls > 1:
            self._run(self._calls // 4 + 1)  # wakes the threads and warms the caches
        return self._run(self._calls)

    def cold_sample(self) -> None:
        return None

    def close(self) -> None:
        del self._call
