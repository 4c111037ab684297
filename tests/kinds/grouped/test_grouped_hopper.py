"""The `wgmma` kernels of `GroupedMatmul` and `Experts`."""

import itertools
import re
from contextlib import closing
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import metasched
from metasched import Experts, GroupedMatmul, Kernel
from metasched.codegen.grouped_scheduler import GroupedTiling
from metasched.compiler import cuda
from metasched.compiler.builder import Builder
from metasched.kinds.grouped.spaces.hopper import HOPPER_SPACES
from metasched.measure.harness import open_harness
from metasched.runtime.executable import load_executable
from metasched.spaces import SPACES
from metasched.target import generic_gpu

HOPPER = generic_gpu("sm_90a")
BLOCK_SCALED = {"weights": "fp8:b128", "scaling": "block"}
GPT_OSS = {"activation": "clamped_silu", "interleaved": True, "bias": True}
GRADIENT = {"stages": 3, "staging": 2, "group": 2, "stream_output": 1, "pdl": 1, "cluster_columns": 1}


def tile(consumers, blocks, columns, **others):
    return {
        "consumers": consumers,
        "blocks": blocks,
        "tile_columns": columns,
        "stages": 3,
        "staging": 2,
    } | others


# Sizes that leave something over in every tile and step. `gather`, and then each product's decisions.
KERNELS = {
    "nt": (GroupedMatmul(1500, 328, 520, 40, "bf16"), "", [tile(2, 2, 96, cluster_rows=2, widths=2, skew=1)]),
    "nn": (
        GroupedMatmul(range(3, 601), 200, 136, 5, "f16", "f32", "nn"),
        "",
        [tile(2, 1, 48, slabs=2, staging=0)],
    ),
    "tn": (
        GroupedMatmul(range(1, 701), 328, 200, 37, "bf16", layout="tn"),
        "_gradient",
        GRADIENT | {"blocks": 2, "tile_columns": 128, "pingpong": 1, "cluster_rows": 2, "step_rows": 32},
    ),
    "gathered": (
        Experts(300, 520, 200, 8, 2, "bf16"),
        "",
        [1, tile(2, 2, 96, cluster_columns=2), tile(3, 1, 48, prefetch=2, staging=1)],
    ),
    "copied": (
        Experts(range(1, 201), 264, 136, 6, 2, "f16", layout="nn", **GPT_OSS),
        "",
        [0, tile(2, 1, 32, pingpong=1), tile(1, 2, 16, blocks_per_sm=2)],
    ),
    "mxfp4": (
        Experts(200, 512, 192, 8, 2, "bf16", "gelu", bias=True, weights="mxfp4"),
        "_packed",
        [1, tile(2, 2, 32), tile(2, 1, 32, cluster_rows=2, slabs=2, depth=2)],
    ),
    "row scaled": (
        Experts(100, 256, 128, 8, 2, "f16", weights="fp8", scaling="row", **GPT_OSS),
        "_packed",
        [1, tile(2, 1, 16), tile(1, 2, 16)],
    ),
    "block scaled": (
        Experts(200, 640, 192, 8, 2, "bf16", **BLOCK_SCALED),
        "_scaled",
        [1, tile(2, 2, 48, widths=2), tile(2, 1, 32, column_parts=2, overlap=1)],
    ),
    "clamped": (
        Experts(100, 264, 136, 6, 2, "bf16", "clamped_silu(1,2,0)"),
        "",
        [1, tile(2, 2, 32), tile(2, 1, 32)],
    ),
    "fp8": (GroupedMatmul(600, 131, 400, 5, "fp8", scaling="row"), "_fp8", [tile(1, 2, 48, staging=0)]),
    "fp8 blocks": (GroupedMatmul(600, 264, 400, 5, "fp8", scaling="block"), "_fp8", [tile(2, 1, 48)]),
}


def decisions_of(space, workload, given):
    """Those that are not given take the plan's defaults."""
    if isinstance(given, dict):
        return given
    found = {"gather": given[0]} if isinstance(workload, Experts) else {}
    for product, own in zip(
        space.assembly(workload, given[0] == 1).products, given[len(found) :], strict=True
    ):
        plan, prefix = space.plan_type(product, HOPPER, **own), f"{product.name}_" * bool(product.routing)
        found |= {prefix * (name != "pdl") + name: getattr(plan, name) for name in plan.decision_names()}
    return found


def build(name, target):
    workload, ending, given = KERNELS[name]
    space = SPACES[f"hopper_grouped{ending}"]
    return workload, Builder().build(workload, target, space, decisions_of(space, workload, given))


@pytest.fixture(scope="module")
def hopper(gpu):
    if gpu.arch != "sm_90a":
        pytest.skip("wgmma needs sm_90a")
    return gpu


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_compile_with_no_spill_and_no_serialised_wgmma(name):
    logs, compile_cubin = [], cuda.compile_cubin

    def logged(*arguments):
        logs.append(found := compile_cubin(*arguments))
        return found

    with mock.patch.object(cuda, "compile_cubin", logged):
        artifact = build(name, HOPPER)[1]
    assert "wgmma.mma_async" in artifact.source and "registers" in logs[0][1]
    assert not re.findall(r".*(?:serialized|[1-9]\d* bytes spill).*", logs[0][1])


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_kernels_pass_every_check(name, hopper):
    workload, artifact = build(name, hopper)
    with (
        closing(open_harness(workload, hopper)) as harness,
        closing(load_executable(artifact, workload, hopper)) as run,
    ):
        assert [harness.check(run, case).fault for case in harness.cases] == [None, None]


@pytest.mark.gpu
def test_a_nan_in_one_group_stays_out_of_the_others_gradients(hopper):
    workload, artifact = build("tn", hopper)
    a, b = (np.ones((100, columns), workload.in_type.numpy) for columns in (workload.n, workload.k))
    a[5:20] = b[5:20] = a[90:] = b[90:] = np.nan
    ends = np.int32([5, 20] + [90] * 35)
    found = Kernel.from_artifact(workload, hopper, artifact)(a, b, ends).astype(np.float32)
    assert (
        (found[0] == 5).all() and np.isnan(found[1]).all() and (found[2] == 70).all() and not found[3:].any()
    )


@pytest.mark.parametrize(
    ("workload", "spaces"),
    [
        (GroupedMatmul(1, 1, 8, 1, "f16"), [""]),
        (GroupedMatmul(100_000, 4096, 4096, 2, "bf16", layout="nn", routing="skew:3"), [""]),
        (GroupedMatmul(3, 8, 8, 5000, "bf16", layout="tn"), ["_gradient"]),
        (GroupedMatmul(9000, 256, 16, 3, "fp8"), ["_fp8"]),
        (Experts(range(1, 4097), 1024, 512, 64, 6, "bf16", routing="skew:1"), [""]),
        (Experts(8192, 1024, 64, 4, 2, "bf16", **BLOCK_SCALED), ["_packed", "_scaled"]),
        (Experts(2, 64, 16, 4, 2, "f16", weights="nvfp4"), ["_packed"]),
        (Experts(2, 64, 24, 4, 2, "f16", weights="int8"), []),  # a tile of the packing holds both gate and up
        (Experts(64, 64, 20, 4, 2, "bf16"), []),
        (GroupedMatmul(64, 60, 64, 4, "bf16", layout="nn"), []),
        (GroupedMatmul(64, 64, 64, 4), []),
    ],
    ids=str,
)
def test_a_space_offers_only_kernels_that_it_accepts(workload, spaces):
    offered = [each for each in HOPPER_SPACES if each.share(workload, HOPPER)]
    assert [each.name.removeprefix("hopper_grouped") for each in offered] == spaces
    assert not any(each.share(workload, generic_gpu("sm_120")) for each in HOPPER_SPACES)
    for space in offered:
        kernels = [each for sketch in space.sketches(workload, HOPPER) for each in sketch.all_decisions()]
        assert len({frozenset(each.items()) for each in kernels}) == len(kernels) > 1
        assert {space.reject(workload, HOPPER, each) for each in kernels[::7]} == {None}


def test_a_wide_tile_has_a_narrow_loop_for_short_runs():
    workload = Experts(range(1, 4097), 1024, 512, 16, 2, "bf16")
    (candidate,) = metasched.sample(workload, HOPPER, 1, spaces=["hopper_grouped"])
    for plan in SPACES["hopper_grouped"].plans(workload, HOPPER, candidate.decisions):
        assert plan.instruction_widths[0] <= 64 < plan.instruction_widths[-1] == plan.tile_columns
        assert replace(plan, stages=40).obstacle() == "the stages do not fit in shared memory"


@pytest.mark.parametrize("cluster_n", [1, 2])
def test_most_tiles_is_what_the_worst_routing_gives(cluster_n):
    tiling = GroupedTiling(n=130, tile_m=64, tile_n=8, cluster_n=cluster_n)
    for rows in (1, 2, 17, 40):
        splits = (np.diff([0, *cuts, rows]) for cuts in itertools.product(range(rows + 1), repeat=2))
        worst = max(-(-sizes // (8 * cluster_n)).sum() for sizes in splits if sizes.min() >= 0)
        assert tiling.most_tiles(rows, 3) == 3 * worst
