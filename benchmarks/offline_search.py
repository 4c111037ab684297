"""Compares strategies inside reduced Hopper spaces that were measured exhaustively.

python benchmarks/offline_search.py record           on a Hopper GPU: writes offline_spaces.json.gz
python benchmarks/offline_search.py replay [PLOT]    anywhere; the plot needs matplotlib
"""

import random
import statistics
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from train_prior import read_compressed, training_set, write_compressed

from metasched import Matmul, Status, Target, Tuner
from metasched.records import Measurement, kernel_key
from metasched.spaces import SPACES, Sketch, matmul_module, trace_spaces
from metasched.strategies import STRATEGIES, TuneContext

RECORDED = Path(__file__).parent / "offline_spaces.json.gz"
SHAPES = [
    Matmul(3072, 5120, 2560, dtype="bf16", layout="nt"),
    Matmul(1536, 1280, 1280, dtype="f16"),
    Matmul(24, 5120, 5120, dtype="bf16", layout="nt"),
    Matmul(384, 640, 8192, dtype="bf16", layout="tn"),
    Matmul(384, 384, 128, batch=48, dtype="f16", layout="nt"),
    Matmul(200, 11008, 2048, dtype="bf16", layout="nt", epilogue="bias+silu"),
]
KERNELS, SEEDS, TRIALS, CLOSE = 300, 20, 96, 1.03


def reduced_space(sketches):
    """Still the built-in space to the kernel cache and the prior, but with these sketches only."""
    space = SPACES["hopper"]
    space.sketches = lambda workload, target: sketches
    return space


def reduced_sketches(workload, target):
    """A seeded part of the full space: sketches drawn evenly, each with three of its choices left open."""
    chance, hopper = random.Random(str(workload)), SPACES["hopper"]
    full, kept, size = hopper.sketches(workload, target), [], 0
    for sketch in chance.sample(full, len(full)):
        varied = [name for name, values in sketch.choices.items() if len(values) > 1]
        left_open = chance.sample(varied, min(3, len(varied)))
        choices = {
            name: {value: values[value] for value in chance.sample(list(values), 2)}
            if name in left_open
            else {max(values, key=values.get): 1.0}
            for name, values in sketch.choices.items()
        }
        kept.append(replace(sketch, choices=choices))
        size += sum(not hopper.reject(workload, target, decisions) for decisions in kept[-1].all_decisions())
        if size >= KERNELS:
            break
    return kept


class Measured(Exception):
    """Ends a search before its race, of which nothing is recorded."""


def stop_before_the_race(progress):
    if progress.phase == "racing":
        raise Measured


def record():
    """Goes on from the shapes that are recorded for this GPU."""
    with Tuner("cuda", ":memory:") as tuner:
        before = read_compressed(RECORDED) if RECORDED.exists() else {}
        spaces = before["spaces"] if before.get("target") == tuner.target.describe() else []
        for workload in SHAPES[len(spaces) :]:
            sketches = reduced_sketches(workload, tuner.target)
            options = {"spaces": [reduced_space(sketches)], "progress": stop_before_the_race}
            with suppress(Measured):
                tuner.tune(workload, "replay-trace", 10 * KERNELS, trials_per_iter=400, **options)
            trials = [[each.decisions, each.seconds] for each in tuner.database.trials(workload)]
            # JSON keeps the order of lists only, and a trace's decisions are in order.
            listed = [
                asdict(s) | {"choices": [[n, list(v.items())] for n, v in s.choices.items()]}
                for s in sketches
            ]
            spaces.append({"workload": workload.describe(), "sketches": listed, "trials": trials})
            write_compressed(RECORDED, {"target": tuner.target.describe(), "spaces": spaces})
            print(f"{workload}: {len(trials)} kernels", flush=True)


def recorded_context(space, target):
    """The context, and each kernel's time by its key."""
    workload = Matmul.from_description(space["workload"])
    sketches = [
        Sketch(s["fixed"], {n: dict(v) for n, v in s["choices"]}, s["weight"]) for s in space["sketches"]
    ]
    times = {kernel_key("hopper", decisions): seconds for decisions, seconds in space["trials"]}
    designs = trace_spaces([reduced_space(sketches)], workload, target)
    return TuneContext(
        matmul_module(workload), designs, [lambda c: c.key in times], 1, 0, workload, target
    ), times


def best_so_far(strategy, context, times, trials):
    """After each trial, the best time as a multiple of the best recorded."""
    strategy.initialize(context)
    strategy.pre_tuning(trials, strategy.trials_per_iter)
    least, curve = min(filter(None, times.values())), [float("inf")]
    while curve[-1] > 1 and (batch := strategy.generate_measure_candidates()) is not None:
        found = [times[candidate.key] for candidate in batch]
        results = [Measurement(Status.OK if seconds else Status.RUN_ERROR, seconds) for seconds in found]
        strategy.notify_runner_results(batch, results)
        for seconds in found:
            curve.append(min(curve[-1], (seconds or float("inf")) / least))
    return curve[1:] + curve[-1:] * (trials + 1 - len(curve))


def trials_needed(curve):
    return next((count for count, ratio in enumerate(curve, 1) if ratio <= CLOSE), len(curve) + 1)


def replay(picture=None):
    recorded, curves = read_compressed(RECORDED), {}
    target, seen = (
        Target.from_description(recorded["target"]),
        {each.workload for trials in training_set()[1].values() for each in trials},
    )
    print(f"{target}: trials to come within 3% of the best, median of {SEEDS} seeds")
    for space in recorded["spaces"]:
        context, times = recorded_context(space, target)
        if context.workload in seen:
            sys.exit(f"the prior was trained on {context.workload}")
        runs = curves[context.workload] = {
            name: [best_so_far(kind(), replace(context, seed=seed), times, TRIALS) for seed in range(SEEDS)]
            for name, kind in STRATEGIES.items()
        }
        least = min(filter(None, times.values()))
        close = sum(seconds <= CLOSE * least for seconds in times.values() if seconds)
        needed = (
            f"{name} {statistics.median(map(trials_needed, found)):g} "
            f"({statistics.median(curve[15] for curve in found) - 1:.1%} behind after 16)"
            for name, found in runs.items()
        )
        print(
            f"{context.workload}: {close} of {len(times)} kernels are close; {', '.join(needed)}", flush=True
        )
    for name in STRATEGIES:
        pooled = statistics.median(trials_needed(curve) for runs in curves.values() for curve in runs[name])
        print(f"all shapes, {name}: {pooled:g}")
    if picture:
        plot(curves, picture)


def plot(curves, picture):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(
        2, -(-len(curves) // 2), figsize=(9, 5.2), sharex=True, layout="constrained"
    )
    for axes, (workload, runs) in zip(panels.flat, curves.items(), strict=False):
        for name, found in runs.items():
            medians = [100 * (statistics.median(column) - 1) for column in zip(*found, strict=True)]
            axes.step(range(1, len(medians) + 1), medians, where="post", label=name)
        axes.axhline(100 * (CLOSE - 1), color="grey", linestyle=":")
        axes.set(xscale="log", ylim=(-0.5, 25), xticks=[1, 4, 16, 64], xticklabels=[1, 4, 16, 64])
        axes.set_title(str(workload), fontsize=9)
    panels[0, 0].legend(frameon=False)
    figure.supxlabel("trials")
    figure.supylabel("% slower than the best recorded kernel")
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    if sys.argv[1:2] not in (["record"], ["replay"]):
        sys.exit(__doc__)
    {"record": record, "replay": replay}[sys.argv[1]](*sys.argv[2:])
