"""A strategy's candidates, with nothing measured and no device needed."""

from collections.abc import Iterable
from typing import Any

from metasched.hardware import resolve_target
from metasched.integers import whole_number
from metasched.measure.preflight import check_supported
from metasched.spaces import Space
from metasched.strategies import Candidate, SearchStrategy, TuneContext
from metasched.target import Target
from metasched.tuning.options import REPLAY_TRACE, SearchOptions
from metasched.version import check_tvm
from metasched.workload import as_workload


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
    """A strategy's first batch on an empty database, by default ReplayTrace's.

    `workload` is a `Matmul` or a PrimFunc, and `target` may be an architecture such as `cuda:sm_90a`.
    """
    count = whole_number("count", count, most=100_000)
    check_tvm()
    options = SearchOptions.checked(
        REPLAY_TRACE if strategy is None else strategy, seed=seed, threads=threads, spaces=spaces
    )
    device, workload = resolve_target(target, allow_absent=True), as_workload(workload)
    check_supported(workload, device)
    searcher, _ = options.strategy_for(workload, device)
    searcher.initialize(TuneContext.create(workload, device, options.spaces, options.threads, options.seed))
    searcher.pre_tuning(count, count)
    candidates = searcher.generate_measure_candidates()
    searcher.post_tuning()
    return candidates or []
