"""The spaces for sm_80 and later. Without a GPU their kernels are only compiled."""

import itertools
from contextlib import closing

import pytest
from drawing import draw_kernels

from metasched import Experts, GroupedMatmul, Kernel
from metasched.compiler.builder import Builder
from metasched.measure.harness import open_harness
from metasched.spaces import SPACES
from metasched.target import generic_gpu

NAMES = ("grouped_mma", "grouped_cuda_cores", "grouped_gradient")
GPT_OSS = {"activation": "gpt-oss", "interleaved": True, "bias": True}
# Sizes that leave something over at every tile and stage.
COMPILED = [
    Experts(range(1, 41), 264, 72, 6, 3, "bf16", layout="nn", **GPT_OSS),
    Experts(1, 384, 128, 9, 3, "f16", weights="fp8:b128", scaling="block"),
    Experts(7, 19, 13, 3, 2, bias=True),
    GroupedMatmul(50, 48, 416, 40, "bf16", "f32", weights="mxfp4"),
    GroupedMatmul(range(2, 41), 150, 272, 3, "fp8", scaling="block"),
    GroupedMatmul(270, 72, 136, 3, "bf16", layout="tn"),
    GroupedMatmul(30, 13, 37, 3, layout="tn"),
    Experts(9, 264, 72, 6, 3, "bf16", "clamped_silu(1,2,0)"),
]
RUN = [
    *COMPILED,
    Experts(range(1, 3), 520, 264, 9, 3, "f16", "gelu", bias=True),
    Experts(3000, 64, 64, 128, 8, "bf16"),  # several blocks sort
    Experts(700, 16, 16, 600, 2, "bf16"),  # more experts than one of them counts
    Experts(19, 384, 128, 4, 2, "bf16", weights="int4:g128"),
    Experts(5, 80, 48, 3, 2, "bf16", weights="fp8", scaling="row"),
    Experts(7, 48, 24, 3, 2, "f16", weights="int8"),
    GroupedMatmul(40, 48, 208, 3, "f16", weights="nvfp4"),
    GroupedMatmul(40, 24, 2048, 3, "fp8", scaling="row"),
    GroupedMatmul(20, 19, 13, 3, "bf16", layout="nn"),
]


def spaces_for(workload, target):
    return [name for name in NAMES if SPACES[name].suits(workload) and SPACES[name].share(workload, target)]


def built(workload, target, seed):
    (name,) = spaces_for(workload, target)
    (kernel,) = draw_kernels(name, workload, target, seed, 1)
    return Builder().build(workload, target, name, kernel.decisions)


@pytest.mark.parametrize("arch", ["sm_86", "sm_90a"])
def test_one_space_has_kernels_for_every_workload(arch):
    target, workloads = generic_gpu(arch), [*RUN, Experts(1, 8, 8, 64, 64, "bf16"), GroupedMatmul(1, 1, 1, 1)]
    for tokens, weights in itertools.product((1, 4096), (None, "int4:g128")):
        workloads.append(Experts(tokens, 4096, 14336, 8, 2, "bf16", weights=weights))
    for workload in workloads:
        (name,) = spaces_for(workload, target)
        likeliest = max(SPACES[name].sketches(workload, target), key=lambda sketch: sketch.weight)
        assert SPACES[name].reject(workload, target, next(likeliest.all_decisions())) is None, workload


@pytest.mark.parametrize(
    ("workload", "arch"), list(zip(COMPILED, itertools.cycle(("sm_80", "sm_90a", "sm_120")))), ids=str
)
def test_kernels_compile_without_a_gpu(workload, arch):
    target = generic_gpu(arch)
    artifact = built(workload, target, 0)
    assert artifact.binary.startswith(b"\x7fELF")
    assert {name for launch in artifact.launches for name in launch.arguments} >= workload.operands.keys()
    assert all(launch.dependent == (target.sm >= 90) for launch in artifact.launches)
    assert all(launch.shared_bytes <= target.shared_bytes for launch in artifact.launches)


def test_one_token_takes_two_launches():
    workload, target, space = (
        Experts(1, 512, 256, 16, 4, "bf16"),
        generic_gpu("sm_90a"),
        SPACES["grouped_mma"],
    )
    likeliest = max(space.sketches(workload, target), key=lambda sketch: sketch.weight)
    assert len(space.program(workload, target, next(likeliest.all_decisions())).functions) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("workload", RUN, ids=str)
def test_kernels_pass_every_check(workload, gpu):
    if gpu.sm < 80:
        pytest.skip("these spaces need sm_80")
    kernel = Kernel.from_artifact(workload, gpu, built(workload, gpu, 1))
    with closing(open_harness(workload, gpu)) as harness:
        assert [harness.check(kernel.executable, case).fault for case in harness.cases] == [None, None]
