"""What the caller of `optimize` asked for, as each of its stages needs it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from metasched.torch.examples import Example
from metasched.torch.searching import tune_all


@dataclass(frozen=True)
class Request:
    example: Example | None
    tokens: Sequence[range] | None
    db: str | None
    deadline: float  # of the searches
    timed: bool
    options: Mapping[str, Any]  # of `Tuner.tune_many`

    def tune(self, counts: Mapping[tuple[Any, str | None], Mapping[Any, int]]) -> dict[Any, str]:
        """`counts` are by device and database. Returns the reasons for which workloads have no result."""
        failures: dict[Any, str] = {}
        for place, ((device, db), own) in enumerate(counts.items()):
            left = max(self.deadline - monotonic(), 0.001) / (len(counts) - place)
            limit = {"time": left} if left < math.inf else {}
            failures |= tune_all(own, device, db, **self.options, **limit).failures
        return failures
