"""Measures kernels of random workloads on a Hopper GPU, and adds them to the prior's training set.

    python benchmarks/collect_trials.py SECONDS [SEED]

A search tries only what already looks fast, so its trials alone cannot show where the estimate is wrong.
"""

import math
import random
import sys
import time
from itertools import pairwise

import live_search
import offline_search
from train_prior import TRIALS, read_compressed, write_compressed

from metasched import Matmul
from metasched.measure.pools import local_pools
from metasched.records import kernel_key
from metasched.spaces import SPACES
from metasched.strategies.cost_model import CostModel, shipped_prior
from metasched.strategies.features import kernel_features
from metasched.tuning.task import TuningTask

KERNELS_OF_EACH_KIND = 16
HELD_OUT = [*offline_search.SHAPES, *live_search.SHAPES["cuda"]]


def random_workload(chance):
    def size(least, most, multiple):
        drawn = math.exp(chance.uniform(math.log(least), math.log(most)))
        return max(1, round(drawn / multiple)) * multiple

    def pick(weights):
        return chance.choices(list(weights), weights.values())[0]

    batch, n, k = 1, size(512, 24576, pick({64: 1, 256: 3})), size(256, 16384, pick({64: 1, 256: 3}))
    kind = pick({"decode": 4, "mid": 6, "large": 3, "batched": 3, "ragged": 1})
    if kind == "batched":
        batch, m, n, k = size(4, 256, 4), size(64, 1024, 64), size(64, 1024, 64), size(48, 512, 16)
    elif kind == "ragged":
        m, n, k = (size(200, 5000, 1) for _ in "mnk")
    else:
        m = size(*{"decode": (1, 80, 1), "mid": (80, 1024, 8), "large": (1024, 8192, 128)}[kind])
    dtype = pick({"bf16": 16, "f16": 10, "fp8": 2, "int8": 1, "f32": 2})
    layout = "nt" if dtype in ("fp8", "int8") or kind == "decode" else pick({"nt": 6, "nn": 3, "tn": 2})
    epilogue = pick({"": 14, "bias": 2, "bias+gelu": 2, "bias+relu": 1, "silu+mul": 1}) * (dtype != "int8")
    precision = pick({"tf32": 1, None: 1}) if dtype == "f32" else None
    return Matmul(m, n, k, batch, dtype, None, layout, epilogue, precision=precision)


def workloads(chance, seen):
    """None is within a doubling of a shape that evaluates the prior, and none takes a millisecond."""
    while True:
        workload = random_workload(chance)
        slow = workload.flops * (15 if workload.product_type.tensor_core_sm is None else 1) > 3e11
        if not slow and workload not in seen and min(map(workload.distance, HELD_OUT)) > 1:
            yield workload


def kernels(workload, target, model, chance):
    """Some as ReplayTrace draws them, some without regard to its weights, and some that the prior likes."""
    shares = {space: space.share(workload, target) for space in SPACES.values() if space.takes is Matmul}
    sketches = {space: space.sketches(workload, target) for space, share in shares.items() if share}

    def draw(number, evenly):
        def pick(options, weights):
            return chance.choices(list(options), None if evenly else list(weights))[0]

        found = {}
        for space in chance.choices(
            list(sketches), [shares[each] * bool(sketches[each]) for each in sketches], k=number
        ):
            sketch = pick(sketches[space], (each.weight for each in sketches[space]))
            decisions = {
                **sketch.fixed,
                **{name: pick(values, values.values()) for name, values in sketch.choices.items()},
            }
            if not space.reject(workload, target, decisions):
                found[kernel_key(space.name, decisions)] = space, dict(sorted(decisions.items()))
        return found

    pool = draw(16 * KERNELS_OF_EACH_KIND, evenly=True)
    scores = model.predict([kernel_features(workload, target, *kernel) for kernel in pool.values()])
    liked = {key: pool[key] for _, key in sorted(zip(scores, pool, strict=True))[:KERNELS_OF_EACH_KIND]}
    return list((liked | draw(KERNELS_OF_EACH_KIND, True) | draw(KERNELS_OF_EACH_KIND, False)).values())


def measured(task, builds):
    for space, decisions, build in builds:
        measurement = task.screen_built(build).result()
        if measurement.error:
            print(f"  {space} {decisions}: {measurement.error}")
        yield [task.workload.describe(defaults=False), space, decisions, measurement.seconds]


def collect(seconds, seed=0):
    end, chance, stored = time.monotonic() + float(seconds), random.Random(int(seed)), read_compressed(TRIALS)
    seen = {Matmul.from_description(workload) for workload, *_ in stored["in_context"]}
    with local_pools("cuda", None, False) as pools:
        if (target := pools.target).describe() != stored["target"]:
            sys.exit(f"the training set is from another GPU, {stored['target']['model']}")
        model = CostModel(target, shipped_prior(target.arch))

        def started(workload):
            task = TuningTask(workload, target, None, pools.builders, pools.runners, {})
            chosen = kernels(workload, target, model, chance)
            return task, [(space.name, each, task.build(space.name, each)) for space, each in chosen]

        try:
            # In pairs, so that the next workload is building while this one is measured.
            for (task, builds), _ in pairwise(map(started, workloads(chance, seen))):
                stored["in_context"] += measured(task, builds)
                print(f"{task.workload}: {len(builds)} kernels", flush=True)
                if time.monotonic() >= end:
                    break
        finally:
            write_compressed(TRIALS, stored)


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    collect(*sys.argv[1:])
