"""Seeded random workloads, and random kernels for them."""

import random
from dataclasses import replace
from types import SimpleNamespace

from metasched import InputError, Matmul
from metasched.spaces import SPACES
from metasched.workload import DTYPES, LAYOUTS

STEPS = (
    "bias",
    "relu",
    "gelu",
    "gelu_tanh",
    "silu",
    "add",
    "mul",
    "scale(2,-1)",
    "scale(0.3,0.25)",
    "cast(bf16)",
)
GPU_SPACES = ("hopper", "mma", "fma", "gemv", "cuda_cores")
CPU_SPACES = ("cpu_packed", "cpu_dot")


def _extent(chance, largest):
    kind = chance.random()
    if kind < 0.15:
        return chance.choice((1, 1, 2, 3, 4))
    extent = round(largest ** chance.uniform(0.4, 1))
    return extent if kind < 0.5 else max(16, extent // 16 * 16)


def _any_workload(chance, largest):
    dtype = chance.choice([*DTYPES, "float16", "bfloat16"])
    workload = Matmul(
        *(_extent(chance, largest) for _ in "mnk"),
        batch=chance.choice((1, 1, 1, 2, 5)),
        dtype=dtype,
        out_dtype=chance.choice(list(DTYPES)) if chance.random() < 0.3 else None,
        layout=chance.choice(LAYOUTS),
        epilogue=chance.choices(STEPS, k=chance.choice((0, 0, 1, 2, 3))),
        precision="tf32" if dtype == "float32" and chance.random() < 0.4 else None,
        accumulate=chance.random() < 0.2,
    )
    for name in "abc":
        if chance.random() < 0.25:
            pitch = workload.operands[name].columns + chance.choice((1, 3, 16, 32))
            workload = replace(workload, **{f"ld{name}": pitch})
        if chance.random() < 0.25:
            padded = workload.operands[name].stride + chance.choice((5, 64))
            workload = replace(
                workload, **{f"stride_{name}": chance.choice((padded, padded if name == "c" else 0))}
            )
    if chance.random() < 0.4 and workload.batch == 1 and not workload.transposed("a"):
        workload = replace(workload, min_m=chance.choice((1, chance.randint(1, workload.m))))
    return workload


def draw_workload(space, target, seed, largest):
    """One to which `space` applies, or None if it has no kernels for this target."""
    chance = random.Random(f"{space}/{seed}")
    for _ in range(2000):
        try:
            workload = _any_workload(chance, largest)
        except InputError:
            continue
        if SPACES[space].share(workload, target):
            return workload
    return None


def spaces_for(workload, target):
    return [name for name, space in SPACES.items() if space.suits(workload) and space.share(workload, target)]


def draw_kernels(space, workload, target, seed, count):
    """Evenly, so that the kernels that a search rarely draws are tested as often."""
    chance, sketches = random.Random(seed), SPACES[space].sketches(workload, target)
    kernels = []
    while len(kernels) < count:
        sketch = chance.choice(sketches)
        decisions = {
            **sketch.fixed,
            **{name: chance.choice(list(values)) for name, values in sketch.choices.items()},
        }
        if not SPACES[space].reject(workload, target, decisions):
            kernels.append(SimpleNamespace(space=SPACES[space], decisions=decisions))
    return kernels
