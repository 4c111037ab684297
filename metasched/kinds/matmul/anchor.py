"""The proof of batch invariance: every kernel must give the very bits of one fixed kernel, the anchor.

The anchor depends on everything but M, and takes 16 rows at a time. So kernels that match it match each
other, whatever M they were tuned for, wherever a row lies and whichever rows lie beside it.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from metasched.compiler.cache import DiskCache, kernel_cache_key
from metasched.errors import MachineError
from metasched.measure.cases import Case, Draw, Verdict
from metasched.runtime.artifact import ROWS, Artifact
from metasched.runtime.executable import load_executable
from metasched.target import Target
from metasched.workload import Matmul, kind_part

_ROWS = 16
# Small enough not to round away the sums of the cancelling case.
_SMALL = 2.0**-14


def needs_anchor(workload: Matmul) -> bool:
    """Sums of integers are exact in any order."""
    return workload.invariant and workload.accumulator.is_float


def cancelling_case(workload: Matmul, random: Case) -> Case:
    """The second half of each sum takes back the first, so the result is all rounding error.

    Rounded to 16 bits, ordinary sums would come out alike in nearly any order.
    """
    draws = dict(random.draws)
    if not workload.quantized:
        draws |= {"a": replace(draws["a"], mirror=-1), "b": replace(draws["b"], mirror=1)}
        draws |= {each.name: Draw(_SMALL, False, True) for each in workload.epilogue_operands if each.rank}
    return Case("cancelling", 3, draws, 0.0)


def not_invariant(verdict: Verdict) -> Verdict:
    return replace(
        verdict, fault=verdict.fault and f"it sums in another order than the anchor: {verdict.fault}"
    )


def _build(workload: Matmul, target: Target) -> Artifact:
    cache, key = DiskCache(), kernel_cache_key(workload, target, "anchor", {})
    if (artifact := cache.get(key)) is None:
        candidates = (
            (space, decisions)
            for space in kind_part(workload.kind, "spaces").SPACES
            if space.suits(workload) and space.share(workload, target) > 0
            for sketch in space.sketches(workload, target)
            for decisions in sketch.all_decisions()
            if space.reject(workload, target, {**space.defaults, **decisions}) is None
        )
        if (first := next(candidates, None)) is None:
            raise MachineError(f"no built-in space has an invariant kernel for {workload}")
        program = first[0].program(workload, target, first[1])
        artifact = kind_part(workload.kind, "tir").compile_program(program, workload, target)
        cache.put(key, artifact)
    return artifact


class Anchor:
    """An executable for the workload, at any M."""

    def __init__(self, workload: Matmul, target: Target) -> None:
        sliced = replace(workload, m=_ROWS, min_m=1)
        self._executable = load_executable(_build(sliced, target), sliced, target)
        self.name, self.workspace_bytes = self._executable.name, self._executable.workspace_bytes
        self._row_bytes = {
            name: each.pitch * each.dtype.size for name, each in sliced.operands.items() if each.run_time_rows
        }

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], object]:
        def run() -> None:
            for first in range(0, addresses[ROWS], _ROWS):
                moved = {name: addresses[name] + first * size for name, size in self._row_bytes.items()}
                rows = min(_ROWS, addresses[ROWS] - first)
                self._executable.bind({**addresses, **moved, ROWS: rows}, stream)()

        return run

    def close(self) -> None:
        self._executable.close()


def require_right(verdict: Verdict) -> None:
    """Or a wrong anchor would condemn every right kernel."""
    if verdict.fault:
        raise MachineError(f"the anchor kernel of the invariance check is wrong: {verdict.fault}")
