"""Generated kernels against NumPy: drawn at random, and on shapes that break matmuls."""

import os
from contextlib import closing

import pytest
from drawing import CPU_SPACES, GPU_SPACES, draw_kernels, draw_workload
from oracle import assert_computes, build, kernel_of

from metasched import Matmul, Status
from metasched.measure.runner_client import RunnerClient
from metasched.spaces import SPACES
from metasched.target import generic_gpu

FIRST_SEED = int(os.environ.get("METASCHED_TEST_SEED", "0"))
CPU_DRAWS = {"cpu_packed": 24, "cpu_dot": 8}
GPU_DRAWS = {"hopper": 60, "mma": 24, "fma": 10, "gemv": 10, "cuda_cores": 16}


@pytest.fixture(scope="module")
def runners():
    found = {}
    yield lambda target: found.get(target) or found.setdefault(target, RunnerClient(target))
    for runner in found.values():
        runner.close()


def check(runner, workload, target, candidate, against_numpy=True):
    """The product's own checker must pass the kernel, and so must an independent one."""
    artifact = build(workload, target, candidate)
    measurement = runner.screen(workload, artifact)
    assert measurement.status is Status.OK, (
        f"{workload!r} {candidate.space.name} {candidate.decisions}: {measurement.error}"
    )
    if against_numpy:
        assert_computes(kernel_of(workload, target, artifact))


def applicable(workload, target):
    return [name for name, space in SPACES.items() if space.share(workload, target)]


def draws(counts, marks=()):
    return [
        pytest.param(space, FIRST_SEED + n, marks=marks)
        for space, count in counts.items()
        for n in range(count)
    ]


@pytest.mark.parametrize(("space", "seed"), draws(CPU_DRAWS) + draws(GPU_DRAWS, pytest.mark.gpu))
def test_drawn_kernels_match_numpy(space, seed, runners, request):
    target = request.getfixturevalue("cpu" if space in CPU_SPACES else "gpu")
    largest = 150 if space in CPU_SPACES else 2200 if seed % 3 == 0 else 500
    if (workload := draw_workload(space, target, seed, largest)) is None:
        pytest.skip(f"{space} has no kernels for {target}")
    for candidate in draw_kernels(space, workload, target, seed, 1 if space in CPU_SPACES else 3):
        check(runners(target), workload, target, candidate)


AWKWARD = [
    Matmul(4, 768, 2048, dtype="f16", layout="nt"),
    Matmul(1, 1000, 512, dtype="f16", epilogue="bias"),
    Matmul(130, 70, 1, dtype="bf16"),
    Matmul(1, 1, 1),
    Matmul(511, 511, 511, dtype="f16"),
    Matmul(257, 64, 128, dtype="f16", layout="tn", lda=264),
    Matmul(257, 64, 128, layout="tn", lda=259),
    Matmul(8, 8, 8, batch=65536, dtype="f16"),
    Matmul(3, 5, 70001, dtype="bf16", layout="nt"),
    Matmul(4, 96, 256, dtype="f16", layout="nt", epilogue="bias+mul", min_m=1),
    Matmul(700, 264, 136, dtype="bf16", layout="nt", min_m=1),
    Matmul(600, 131, 1100, accumulate=True, min_m=65),
    Matmul(70001, 3, 2, dtype="int8"),
    Matmul(1, 16, 24, dtype="uint32", epilogue="scale(2,-1)", accumulate=True),
    Matmul(5, 16, 1, dtype="int32", epilogue="scale(3,0)+relu+mul+relu"),
    Matmul(24, 24, 16, batch=4, dtype="f16", layout="nt", lda=64, stride_a=16, ldc=96, stride_c=24),
]


@pytest.mark.parametrize("workload", AWKWARD, ids=str)
def test_awkward_shapes_in_every_space(workload, target, runners):
    spaces = applicable(workload, target)
    assert spaces
    for space in spaces:
        for candidate in draw_kernels(space, workload, target, FIRST_SEED, 1 if target.kind == "cpu" else 2):
            check(runners(target), workload, target, candidate)


HUGE = [
    Matmul(8192, 14336, 8192, dtype="bf16", layout="nt"),
    Matmul(46400, 46400, 16, dtype="f16", layout="nt"),
    Matmul(46401, 46403, 9, dtype="f16"),
]


@pytest.mark.gpu
@pytest.mark.parametrize("workload", HUGE, ids=str)
def test_huge_shapes_in_every_space(workload, gpu):
    with closing(RunnerClient(gpu)) as runner:
        for space in applicable(workload, gpu):
            check(
                runner, workload, gpu, *draw_kernels(space, workload, gpu, FIRST_SEED, 1), against_numpy=False
            )


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_90a", "sm_120"])
@pytest.mark.parametrize("space", GPU_SPACES)
def test_cuda_spaces_compile_without_a_gpu(space, arch):
    target = generic_gpu(arch)
    for seed in range(FIRST_SEED, FIRST_SEED + (6 if arch == "sm_90a" else 2)):
        workload = draw_workload(space, target, seed, 2000)
        assert (workload is not None) == (
            space == "cuda_cores" or arch == "sm_90a" or (space != "hopper" and arch != "sm_75")
        )
        if workload is None:
            return
        artifact = build(workload, target, *draw_kernels(space, workload, target, seed, 1))
        assert artifact.binary.startswith(b"\x7fELF")
        assert artifact.launches[-1].kernel.startswith(workload.name)
        arguments = {name for launch in artifact.launches for name in launch.arguments}
        assert arguments <= {*workload.operands, *artifact.tensor_maps, "workspace", "m"}
