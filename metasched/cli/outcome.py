"""The end of `metasched tune`, as people read it."""

import statistics
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from metasched.cli.output import decisions_text, duration, number, print_table, print_text, ratio
from metasched.workload import Workload

if TYPE_CHECKING:
    from metasched.tuning.results import ManyResults, TuneResult

_MOST_UNREACHED_ROWS = 100  # more would scroll the results away


def print_outcome(outcome: "ManyResults", as_table: bool, beside_json: bool) -> None:
    with redirect_stdout(sys.stderr if beside_json else sys.stdout):
        if as_table or len(outcome.counts) > 1:
            _print_totals(outcome)
        elif outcome.results:
            print_text(_summary(*outcome.results.values()))


def _print_totals(outcome: "ManyResults") -> None:
    def row(workload: Workload, count: int) -> list[object]:
        if (result := outcome.results.get(workload)) is None:
            return [
                workload,
                count,
                *"-----",
                "failed" if workload in outcome.failures else "not reached in time",
            ]
        times = duration(result.best.seconds), duration(result.baseline.seconds if result.baseline else None)
        ending = "" if result.stopped_by in ("trials", "time") else result.stopped_by
        return [workload, count, result.trials, *times, ratio(result.speedup), result.best.id, ending]

    header = ["workload", "count", "trials", "time", "vendor", "gain", "record", ""]
    listed = {*outcome.results, *outcome.failures}
    if (unreached := len(outcome.counts) - len(listed)) <= _MOST_UNREACHED_ROWS:
        listed, unreached = set(outcome.counts), 0
    print_table(header, (row(*pair) for pair in outcome.counts.items() if pair[0] in listed), header[1:-1])
    if unreached:
        print_text(f"{unreached:,} more workloads were not reached in time; --json lists them")
    if (totals := outcome.totals())[0]:
        gains = [result.speedup for result in outcome.results.values() if result.speedup]
        print_text(
            f"\nweighted total: {duration(totals[0])} against the vendor's {duration(totals[1])}, "
            f"{ratio(totals[1] / totals[0])}; geometric mean {ratio(statistics.geometric_mean(gains))}; "
            f"tuned in {outcome.elapsed:.0f} s"
        )


def _summary(result: "TuneResult") -> str:
    best, baseline = result.best, result.baseline
    versus = f", {ratio(result.speedup)} {baseline.name} ({duration(baseline.seconds)})" if baseline else ""
    ending = {
        "trials": "",
        "time": "; the time is up",
        "exhausted": "; the design space is exhausted",
        "converged": "; it had stopped improving",
    }
    stop = ending[result.stopped_by]
    by_m = ", ".join(f"{ratio(gain)} at M = {m}" for m, gain in result.speedups_by_m.items())
    versus += f"\n  {by_m}; the library runs where it is faster" * bool(by_m)
    return (
        f"{result.workload}: {duration(best.seconds)}, {number(best.tflops)} TFLOPS{versus}\n"
        f"  record {best.id}, {best.space}: {decisions_text(best.decisions)}\n"
        f"  {result.trials} trials, {result.new_trials} new, in {result.elapsed:.1f} s{stop}"
    )
