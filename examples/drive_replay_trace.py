"""Drives ReplayTrace by hand, for a GPU that need not be present, with a postprocessor of our own."""

from dataclasses import replace

from metasched import Matmul, Status
from metasched.records import Measurement
from metasched.strategies import ReplayTrace, TuneContext
from metasched.target import generic_gpu

workload = Matmul(4096, 4096, 4096, dtype="bf16", layout="nt")
context = TuneContext.create(workload, generic_gpu("sm_90a"), spaces=["hopper"], threads=2, seed=1)
context = replace(context, postprocessors=[*context.postprocessors, lambda c: c.decisions["stages"] >= 4])

strategy = ReplayTrace()
strategy.initialize(context)
strategy.pre_tuning(max_trials=5, trials_per_iter=2)
while (candidates := strategy.generate_measure_candidates()) is not None:
    for candidate in candidates:
        assert candidate.decisions["stages"] >= 4
        print(strategy.window, candidate.decisions)
    # Only results move the window on. A real loop would build and time the candidates here.
    strategy.notify_runner_results(
        candidates, [Measurement(Status.RUN_ERROR, error="not run")] * len(candidates)
    )
strategy.post_tuning()
