"""A strategy's candidates, with nothing measured and no device needed."""

from collections.abc import Iterable
from typing import Any

from metasched.hardware import resolve_target
from metasched.integers import whole_number
from metasched.spaces import Space
from metasched.strategies import Candidate, SearchStrategy, TuneContext
from metasched.target import Target
from metasched.tuning.options import choose_strategy, sampling_threads
from metasched.tuning.preflight import check_tvm


def sample(
    workload: Any,
    target: str | Target = "auto",
    count: int = 8,
    *,
    strategy: str | SearchStrategy | None = None,
    seed: int = 0,
    threads: int | None = None,
    spaces: Iterable[str | Space] | None = None,
) -> list[Candidate]:
    """The first `count` that `tune` would try on an empty database. `target` may be `cuda:sm_90a`.

    `workload` is a `Matmul` or a PrimFunc.
    """
    count = whole_number("count", count, most=100_000)
    check_tvm()
    searcher, device = choose_strategy(strategy), resolve_target(target, allow_absent=True)
    searcher.initialize(TuneContext.create(workload, device, spaces, sampling_threads(threads), seed))
    searcher.pre_tuning(count, count)
    candidates = searcher.generate_measure_candidates()
    searcher.post_tuning()
    return candidates or []
