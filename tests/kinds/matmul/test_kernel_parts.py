"""Parts of GPU kernels that random draws seldom reach, each at the edges of what it takes."""

import re
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
from oracle import assert_computes, build, kernel_of, make_operands

from metasched import Matmul, Status
from metasched.codegen.ampere.loader import Burst
from metasched.kinds.matmul.spaces.invariance import OTHER_ORDER
from metasched.measure.runner_client import RunnerClient
from metasched.spaces import SPACES
from metasched.target import generic_gpu

HOPPER = {"swap": 0, "consumers": 1, "blocks": 1, "tile_columns": 64, "stages": 4, "pdl": 1, "group": 4}
WIDE = {"consumers": 2, "tile_columns": 256, "staging": 2}
WARPS = {"warps_down": 2, "warps_across": 2, "warp_rows": 32, "warp_columns": 32, "stages": 3}
USUAL = {
    "hopper": HOPPER,
    "gemv": {"columns": 2, "warps": 2, "unroll": 1, "pdl": 2, "prefetch": 0},
    "mma": WARPS,
    "fma": WARPS | {"lanes_down": 4, "unroll": 8, "transpose_on_load": 1},
}


def half(m, n, k, **fields):
    return Matmul(m, n, k, **{"dtype": "f16", "layout": "nt"} | fields)


CASES = {
    "stream-K of one tile": ("hopper", half(60, 50, 4000), {"stream_k": 1}),
    "stream-K of few tiles": ("hopper", half(40, 3000, 1500), {"stream_k": 1, "swap": 1, "tile_columns": 40}),
    "stream-K of short tiles": ("hopper", half(900, 1000, 130, accumulate=True), {"stream_k": 1}),
    "stream-K of whole waves": ("hopper", half(768, 1408, 512), {"stream_k": 1, "prefetch": 2, "early": 1}),
    "stream-K in clusters": (
        "hopper",
        half(2500, 4000, 600, epilogue="bias+relu"),
        WIDE | {"stream_k": 2, "cluster_rows": 2, "lean_epilogue": 1},
    ),
    "stream-K of a range": ("hopper", half(1500, 1001, 1003, min_m=1), {"stream_k": 2, "staging": 1}),
    "stream-K of a batch": (
        "hopper",
        half(130, 200, 1100, batch=7, dtype="int8"),
        {"stream_k": 1, "blocks": 2},
    ),
    "stream-K of fp8": ("hopper", half(300, 2000, 2000, dtype="fp8"), {"stream_k": 1, "promote": 2}),
    "pushed sums": (
        "hopper",
        half(250, 500, 1000, epilogue="bias"),
        WIDE | {"staging": 0, "split_k": 3, "push": 1},
    ),
    "split of clusters": (
        "hopper",
        half(390, 500, 3000, epilogue="bias"),
        WIDE | {"global_split": 7, "cluster_rows": 2},
    ),
    "split of a range": (
        "hopper",
        half(300, 200, 200, dtype="int8", min_m=1),
        {"global_split": 2, "prefetch": 2},
    ),
    "split past one wave": ("hopper", half(700, 900, 500, batch=2), {"global_split": 3, "stages": 12}),
    "split multiply-adds": ("fma", Matmul(100, 150, 333, layout="nt", min_m=1), {"global_split": 4}),
    "streamed multiply-adds": (
        "fma",
        Matmul(1100, 900, 333, layout="nt", epilogue="bias+relu", accumulate=True),
        {"stream_k": 1, "pdl": 1},
    ),
    "streamed range": ("fma", Matmul(700, 1500, 520, min_m=1), {"stream_k": 1, "spread": 1, "unroll": 32}),
    "streamed integers": (
        "fma",
        Matmul(70, 130, 1000, batch=5, dtype="int32", layout="nt"),
        {"stream_k": 2, "transpose_on_load": 0, "sum_sets": 2, "blocks_per_sm": 2},
    ),
    "spread copies": ("fma", Matmul(131, 70, 75, layout="nt", min_m=1), {"spread": 1, "unroll": 32}),
    "fewer copies than bursts": (
        "fma",
        Matmul(9, 300, 203, layout="nt"),
        {"spread": 1, "unroll": 32, "warps_down": 1, "warps_across": 4, "warp_rows": 16, "global_split": 5},
    ),
    "two sets of sums": (
        "fma",
        Matmul(100, 150, 333, layout="nt", epilogue="bias"),
        {"transpose_on_load": 0, "sum_sets": 2, "global_split": 2},
    ),
    "streamed float64": (
        "mma",
        Matmul(900, 1000, 250, dtype="f64", out_dtype="f32", layout="nt", epilogue="bias", min_m=1),
        {"stream_k": 1, "overlap": 1, "staging": 1},
    ),
    "split float64": ("mma", Matmul(70, 90, 333, dtype="f64", accumulate=True), {"global_split": 3}),
    "split mma": (
        "mma",
        half(17, 300, 1000, accumulate=True),
        {"global_split": 5, "overlap": 1, "staging": 1},
    ),
    "wide store": (
        "hopper",
        half(500, 200, 128, batch=2, epilogue="bias+gelu"),
        {"swap": 1, "consumers": 2, "tile_columns": 168, "staging": 2, "store_columns": 56, "wide_store": 1},
    ),
    "wide store of split sums": (
        "hopper",
        half(37, 204, 900, min_m=1, accumulate=True),
        {"swap": 1, "tile_columns": 40, "split_k": 3, "push": 1, "wide_store": 1},
    ),
    "transposed store": (
        "hopper",
        half(500, 200, 128, batch=2, epilogue="bias+gelu"),
        {"swap": 1, "blocks": 2, "tile_columns": 168, "staging": 2, "store_columns": 56, "lean_epilogue": 1},
    ),
    "transposed store of a range": (
        "hopper",
        half(5, 1000, 512, dtype="bf16", min_m=1),
        {"swap": 1, "tile_columns": 8, "staging": 1, "store_columns": 8, "stream_k": 1},
    ),
    "lean gelu": (
        "hopper",
        half(64, 64, 16, out_dtype="f32", epilogue="scale(4)+gelu"),
        {"lean_epilogue": 1},
    ),
    "pushed to few": ("hopper", half(9, 700, 2000), {"swap": 1, "tile_columns": 16, "split_k": 8, "push": 1}),
    "pushed in a range": (
        "hopper",
        half(300, 100, 700, dtype="int8", min_m=1),
        {"blocks": 2, "split_k": 2, "push": 1},
    ),
    "trimmed": ("hopper", half(3, 1000, 520), {"trim": 1, "tile_columns": 8, "slabs": 2}),
    "trimmed and shared": (
        "hopper",
        half(40, 999, 1520, layout="nn", min_m=2),
        {"trim": 1, "cluster_columns": 2, "staging": 1, "slabs": 4, "stages": 3},
    ),
    "lean epilogue": (
        "hopper",
        half(300, 402, 200, dtype="bf16", epilogue="bias+mul+bias+relu"),
        {"consumers": 2, "pingpong": 1, "tile_columns": 176, "lean_epilogue": 1},
    ),
    "lean float32 bias": (
        "hopper",
        half(70, 130, 64, out_dtype="f32", epilogue="bias+relu"),
        {"tile_columns": 80, "staging": 2, "lean_epilogue": 1},
    ),
    "lean and swapped": ("hopper", half(5, 131, 64, epilogue="bias+relu"), {"swap": 1, "lean_epilogue": 1}),
    "fp8": ("mma", half(200, 136, 3000, dtype="fp8", epilogue="bias"), {"overlap": 1, "staging": 1}),
    "fp8 copied first": ("mma", half(33, 67, 45, dtype="fp8", layout="tn"), {}),
    "both transposed": ("fma", Matmul(131, 70, 203, layout="nt", min_m=1), {}),
    "the smaller copied": (
        "fma",
        Matmul(21, 300, 203, layout="nt", min_m=1),
        {"transpose": 2, "transpose_on_load": 0, "block_copy": 1, "warp_rows": 16},
    ),
    "the smaller transposed": (
        "fma",
        Matmul(300, 21, 203, layout="nt"),
        {"transpose_on_load": 2, "warp_columns": 16, "lanes_down": 8},
    ),
    "one transposed": ("fma", Matmul(200, 130, 64, batch=3), {"warp_rows": 64, "lanes_down": 8}),
    "copied in blocks": (
        "fma",
        Matmul(203, 131, 100, layout="nt", min_m=2),
        {"transpose_on_load": 0, "transpose": 1, "block_copy": 1},
    ),
    "bytes copied in blocks": (
        "hopper",
        half(36, 260, 77, batch=3, dtype="int8", layout="tn"),
        {"block_copy": 1},
    ),
    "odd width": (
        "hopper",
        half(300, 1000, 200, min_m=5),
        {"tile_columns": 168, "staging": 2, "store_columns": 56},
    ),
    "whole rows staged": (
        "hopper",
        half(200, 400, 64, batch=2, epilogue="bias+relu"),
        {"blocks": 2, "tile_columns": 136, "staging": 1, "store_columns": 136, "lean_epilogue": 1},
    ),
    "every fourth row": (
        "hopper",
        half(1000, 1000, 1000, epilogue="bias+relu"),
        {"interleave": 4, "blocks": 2, "staging": 2, "cluster_columns": 2, "prefetch": 2, "early": 1},
    ),
    "every fourth row, swapped": (
        "hopper",
        half(404, 136, 200, dtype="bf16", layout="nn", accumulate=True, ldc=144),
        {"interleave": 4, "swap": 1, "tile_columns": 104, "split_k": 2, "push": 1},
    ),
    "every fourth row of a short K": ("hopper", half(196, 51, 7, lda=24), {"interleave": 4}),
    "every other row of bytes": (
        "hopper",
        half(130, 70, 1248, dtype="int8", layout="nn"),
        {"interleave": 2, "stream_k": 1},
    ),
    "preloaded": (
        "gemv",
        half(3, 101, 2056, epilogue="add", constant=True, min_m=1),
        {"preload": 1, "unroll": 2},
    ),
    "preloaded twice": ("gemv", half(1, 77, 1624, gate="silu", norm=1e-5, constant=True), {"preload": 2}),
    "too short to preload": ("gemv", half(2, 40, 264, constant=True), {"preload": 2}),
    "integers transposed": ("fma", Matmul(64, 400, 100, dtype="int32", layout="tt"), {"warp_columns": 64}),
}


def artifact_of(case, target):
    space, workload, decisions = CASES[case]
    return build(workload, target, SimpleNamespace(space=space, decisions=USUAL[space] | decisions))


@pytest.fixture(scope="module")
def runner(gpu):
    with closing(RunnerClient(gpu)) as client:
        yield client


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_it_is_right_and_repeats_exactly(case, gpu, runner):
    space, workload, _ = CASES[case]
    if not SPACES[space].share(workload, gpu) or (workload.constant and gpu.sm < 90):
        pytest.skip(f"{space} has no kernels for {gpu}")
    artifact = artifact_of(case, gpu)
    measurement = runner.screen(workload, artifact)
    assert measurement.status is Status.OK, measurement.error
    kernel = kernel_of(workload, gpu, artifact)
    assert_computes(kernel)

    def result():
        arrays = make_operands(workload)
        return kernel(arrays.pop("a"), arrays.pop("b"), out=arrays.pop("c"), **arrays).tobytes()

    assert result() == result() == result()


@pytest.mark.parametrize(
    "case",
    [
        "stream-K of a range",
        "pushed to few",
        "lean epilogue",
        "odd width",
        "copied in blocks",
        "streamed integers",
        "streamed range",
        "streamed float64",
        "fewer copies than bursts",
    ],
)
def test_it_compiles_without_a_gpu(case):
    assert artifact_of(case, generic_gpu("sm_90a")).binary.startswith(b"\x7fELF")


@pytest.mark.parametrize("copies", range(10))
def test_bursts_issue_every_copy_once(copies):
    shares = [Burst(index, 4).of(range(copies)) for index in range(4)]
    assert [each for share in shares for each in share] == list(range(copies))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize(
    ("decisions", "reason"),
    [
        ({"sum_sets": 2}, "read along K"),
        ({"sum_sets": 3, "transpose_on_load": 0}, "read along K"),
        ({"spread": 1}, "unrolled whole"),
        ({"spread": 1, "unroll": 32, "stages": 5}, "every stage"),
        ({"stream_k": 1, "global_split": 2}, "one way"),
    ],
)
def test_multiply_adds_refuse_decisions_that_do_not_go_together(decisions, reason):
    workload, target = Matmul(64, 64, 128, layout="nt"), generic_gpu("sm_90a")
    assert reason in SPACES["fma"].reject(workload, target, USUAL["fma"] | decisions)


def test_an_output_too_wide_to_stage_is_refused():
    workload, target = Matmul(64, 64, 128, dtype="f64"), generic_gpu("sm_90a")
    assert "cannot be staged" in SPACES["mma"].reject(workload, target, WARPS | {"staging": 1})


@pytest.mark.parametrize("decisions", [{"stream_k": 1}, {"sum_sets": 2, "transpose_on_load": 0}], ids=str)
def test_invariant_multiply_adds_keep_one_order(decisions):
    usual, target, fma = Matmul(200, 3000, 1024, layout="nt"), generic_gpu("sm_90a"), SPACES["fma"]
    (name, value), invariant = next(iter(decisions.items())), replace(usual, invariant=True)

    def offers(workload):
        found = fma.sketches(workload, target)
        return any(each.fixed.get(name) == value or value in each.choices.get(name, ()) for each in found)

    assert offers(usual) and not fma.reject(usual, target, USUAL["fma"] | decisions)
    assert not offers(invariant) and fma.reject(invariant, target, USUAL["fma"] | decisions) == OTHER_ORDER


@pytest.mark.parametrize("case", [name for name in CASES if name.startswith("every")])
def test_interleaved_rows_are_loaded_from_boundaries_and_to_the_end_of_k(case):
    space, workload, decisions = CASES[case]
    target = generic_gpu("sm_90a")
    assert artifact_of(case, target).binary.startswith(b"\x7fELF")
    plan, period = SPACES[space].plan(workload, target, HOPPER | decisions), decisions["interleave"]
    for row in range(workload.m):
        inside, group = divmod(row, period)
        for name in "ac":
            start = plan.workload.operands[name].offset(group, inside, 0)
            assert start == workload.operands[name].offset(0, row, 0)
        assert (workload.operands["a"].offset(0, row, 0) - plan.lead(group)) * workload.in_type.size % 64 == 0
        assert plan.steps * plan.tile_k - plan.lead(group) >= workload.k


@pytest.mark.parametrize(
    "fields", [{"m": 1002}, {"k": 1024}, {"k": 1001}, {"epilogue": "add"}, {"invariant": True}, {"min_m": 4}]
)
def test_rows_are_interleaved_only_where_that_is_right_and_can_pay(fields):
    target, hopper, usual = generic_gpu("sm_90a"), SPACES["hopper"], half(1000, 1000, 1000)
    assert not hopper.reject(usual, target, HOPPER | {"interleave": 4})
    assert "interleaved" in hopper.reject(replace(usual, **fields), target, HOPPER | {"interleave": 4})


@pytest.mark.parametrize(
    ("case", "early"), [("preloaded", 4), ("preloaded twice", 4), ("too short to preload", 0)]
)
def test_one_row_loads_only_constant_weights_before_it_waits(case, early):
    target, (_, workload, decisions) = generic_gpu("sm_90a"), CASES[case]
    body = artifact_of(case, target).source.rpartition("__global__")[2]
    loads = [line for line in body.partition("griddepcontrol_wait")[0].splitlines() if "ptx_ld_vec" in line]
    assert len(loads) == early and all(re.search(r"\(+(b|up) \+", line) for line in loads)
    assert "constant" in SPACES["gemv"].reject(
        replace(workload, constant=False), target, USUAL["gemv"] | decisions
    )


def test_a_search_meets_rows_in_both_orders():
    sketches = SPACES["hopper"].sketches(half(1000, 1000, 1000), generic_gpu("sm_90a"))
    assert {each.fixed.get("interleave") for each in sketches} == {None, 4}


@pytest.mark.parametrize("arch", ["sm_89", "sm_120"])
def test_fp8_reaches_the_tensor_cores_without_wgmma(arch):
    target, workload = generic_gpu(arch), CASES["fp8"][1]
    assert SPACES["mma"].share(workload, target) > 100 * SPACES["cuda_cores"].share(workload, target)
    assert "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32" in artifact_of("fp8", target).source
    assert not SPACES["mma"].share(workload, generic_gpu("sm_86"))
