"""TVM's rules as one of our spaces."""

import math
import random

import pytest
import tir_functions as tir
import tvm
import tvm_ffi
from tvm.script import tirx as T

import metasched
from metasched import BuildError, InputError, Matmul
from metasched.compiler.builder import Builder
from metasched.spaces import SPACES
from metasched.strategies import TuneContext
from metasched.strategies.genomes import Breeder
from metasched.target import generic_gpu
from metasched.workload import as_workload

RULES, HOPPER = SPACES["rules"], generic_gpu("sm_90a")


def sample(function, target, count, **options):
    return metasched.sample(function, target, count, strategy="replay-trace", **options)


def test_decisions_alone_give_a_candidates_schedule(cpu):
    for function, target in [(tir.convolution(), cpu), (tir.softmax(), cpu), (tir.softmax(), HOPPER)]:
        candidates = sample(function, target, 4, threads=2)
        assert candidates == sample(function, target, 4, threads=1)
        assert len({candidate.key for candidate in candidates}) == 4
        for candidate in candidates:
            replayed = RULES.replay(as_workload(function), target, candidate.decisions)
            assert tvm_ffi.structural_equal(replayed.mod, candidate.schedule.mod)


def test_decisions_that_do_not_fit_are_refused(cpu):
    workload = as_workload(tir.matmul())
    good = sample(workload, cpu, 1)[0].decisions
    for bad in ({**good, "tile0_1": 7}, {**good, "sketch": -1}, {**good, "unroll0": 5}, {"sketch": 0}):
        with pytest.raises(BuildError, match="these decisions"):
            Builder().build(workload, cpu, "rules", bad)
    with pytest.raises(BuildError, match="has no kernels for"):
        Builder().build(Matmul(4, 4, 4), cpu, "rules", good)
    with pytest.raises(InputError, match=r"no kernel for .* in the spaces cpu_packed"):
        sample(workload, cpu, 1, spaces=["cpu_packed"])


@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (tir.row_sum(), 1),
        (tir.embedding, 1),
        (tir.select(), 1),
        (tir.convolution(), 1),
        (tir.axpy, 1),
        (tir.log_and_root(), 2),
    ],
)
def test_gpu_candidates_compile_to_cubins(function, launches):
    workload = as_workload(function)
    artifact = Builder().build(workload, HOPPER, "rules", sample(workload, HOPPER, 1)[0].decisions)
    assert artifact.binary.startswith(b"\x7fELF") and len(artifact.launches) == launches
    assert {name for launch in artifact.launches for name in launch.arguments} == set(workload.slots)


def test_reductions_across_threads_compile():
    workload = as_workload(tir.row_sum())
    sources = [
        Builder().build(workload, HOPPER, "rules", c.decisions).source for c in sample(workload, HOPPER, 3)
    ]
    assert any("__shfl_down_sync" in source for source in sources)


def test_what_passes_between_launches_lies_in_the_workspace():
    artifact = Builder().build(as_workload(tir.softmax()), HOPPER, "unscheduled", {})
    # The maxima, the exponentials and their sums, each on a multiple of 256 bytes.
    assert artifact.workspace_bytes == 256 + 12 * 64 * 4 + 256
    assert [set(launch.arguments) for launch in artifact.launches] == [
        {"p0", "workspace_0"},
        {"p0", "workspace_0", "workspace_256"},
        {"workspace_256", "workspace_3328"},
        {"p1", "workspace_256", "workspace_3328"},
    ]


def test_an_update_in_place_runs_in_parallel_and_a_running_sum_does_not(cpu):
    @T.prim_func(s_tir=True)
    def running_sum(x: T.Buffer((301,), "float32")):
        for i in range(300):
            with T.sblock("step"):
                vi = T.axis.remap("S", [i])
                x[vi + 1] = x[vi + 1] + x[vi]

    assert "T.parallel" in sample(tir.axpy, cpu, 1)[0].schedule.mod.script()
    (only,) = sample(running_sum, cpu, 4)
    assert tvm_ffi.structural_equal(only.schedule.mod["main"].body, running_sum.body, map_free_vars=True)


def test_evolution_varies_every_kind_of_decision(cpu):
    context = TuneContext.create(tir.convolution(), cpu)
    untouched = tvm.ir.save_json(context.module)
    breeder, chance = Breeder(context), random.Random(0)
    changed, expressed = set(), 0
    for _ in range(20):
        parent = breeder.draw(chance)
        before = breeder.decisions(parent)
        assert breeder.nearest(RULES, before) == parent
        for child in (breeder.mutate(parent, chance), breeder.cross(parent, breeder.draw(chance), chance)):
            after = breeder.decisions(child)
            assert math.prod(after[f"tile1_{level}"] for level in range(4)) == 8
            expressed += breeder.express(child) is not None
            changed |= {name.rstrip("0123456789_") for name in after if after[name] != before.get(name)}
    assert changed == {"sketch", "tile", "unroll", "location"} and expressed > 20
    assert tvm.ir.save_json(context.module) == untouched
    assert RULES.features(context.workload, cpu, before).keys() >= {"level_3_of_4", "level_1_of_2"}
