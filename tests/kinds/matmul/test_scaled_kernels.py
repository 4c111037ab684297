"""Kernels for block-scaled fp8, and for activations that are rounded to fp8 on the way in."""

import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from drawing import draw_kernels, spaces_for
from oracle import build, kernel_of
from quantized import assert_computes_quantized, by_nearest_code

import metasched
from metasched import InputError, Matmul, Status
from metasched.baselines import baselines_of
from metasched.codegen import activation_rounding
from metasched.codegen.hopper.block_scales import StagedScales
from metasched.measure.runner_client import RunnerClient
from metasched.quantization.activations import rounded_activations
from metasched.spaces import SPACES
from metasched.target import generic_gpu
from metasched.workload.quantized import ROUNDED_WITH

SEED = int(os.environ.get("METASCHED_TEST_SEED", "0"))


def scaled(scaling, m, n, k, **extras):
    return Matmul(m, n, k, dtype="fp8", layout="nt", scaling=scaling, **extras)


def rounding(scaling, m, n, k, dtype="bf16", **extras):
    return Matmul(m, n, k, dtype=dtype, layout="nt", weights=ROUNDED_WITH[scaling], scaling=scaling, **extras)


ROUNDING = [
    rounding("block", 11, 150, 395, min_m=1, epilogue="bias", lda=1001),
    rounding("row", 5, 40, 200, "f16", accumulate=True),
]


def one_of_each_space(workload, target):
    spaces = spaces_for(workload, target)
    assert spaces
    return [each for space in spaces for each in draw_kernels(space, workload, target, SEED, 1)]


@pytest.mark.parametrize("workload", ROUNDING, ids=str)
def test_rounding_kernels_and_their_baseline(workload, device, runner):
    for candidate in one_of_each_space(workload, device):
        artifact = build(workload, device, candidate)
        found = runner.screen(workload, artifact)
        assert found.status is Status.OK, f"{candidate}: {found.error}"
        assert_computes_quantized(kernel_of(workload, device, artifact))
    for call in baselines_of(workload).default_calls(workload, device):
        assert runner.screen(workload, call).status is Status.OK


def test_every_magnitude_is_rounded_as_the_rule_says(device):
    workload = rounding("block", 64, 128, 128, out_dtype="f32")
    random = np.random.default_rng(SEED)
    x = random.normal(size=(64, 128)) * 2.0 ** random.integers(-20, 1, (64, 128))  # down to subnormal codes
    x[:3, 0] = 448, 450, 446  # the greatest that a scale holds, and its neighbours
    x[3, :4] = 448, 17, 19, 2.5 / 512  # ties
    x[8:] *= 2.0 ** np.linspace(-40, 60, 56).round()[:, None]
    x[4] = 0
    x = x.astype(workload.in_type.numpy)
    expected = by_nearest_code(x, 128)
    np.testing.assert_array_equal(rounded_activations(x, "block"), expected)
    x[5, 7], x[6, 9], expected[5:7] = np.inf, np.nan, np.nan
    identity = metasched.pack("fp8:b128", np.eye(128), np.ones((1, 1)))
    for candidate in one_of_each_space(workload, device):
        found = kernel_of(workload, device, build(workload, device, candidate))(x, identity)
        np.testing.assert_array_equal(
            np.where(np.isinf(found), np.nan, found), expected, err_msg=str(candidate)
        )


def test_a_kernel_that_does_not_round_loses(device, runner, monkeypatch):
    monkeypatch.setattr(activation_rounding, "rounded", lambda x, *scales: x)
    space = "cpu_decode" if device.kind == "cpu" else "decode"
    (candidate,) = draw_kernels(space, ROUNDING[1], device, SEED, 1)
    found = runner.screen(ROUNDING[1], build(ROUNDING[1], device, candidate))
    assert found.status is Status.WRONG_RESULT and "on small-integer inputs" in found.error


@pytest.mark.parametrize(("weights", "scaling"), [("fp8", "block"), ("int8", "row"), (None, "row")])
def test_activations_are_rounded_only_for_weights_of_the_same_scaling(weights, scaling):
    with pytest.raises(InputError, match=f"give weights {ROUNDED_WITH[scaling]}, and"):
        Matmul(8, 128, 128, dtype="bf16", layout="nt", weights=weights, scaling=scaling)


GPU_KERNELS = [
    ("hopper_scaled", scaled("block", 70, 1000, 2100, min_m=3, epilogue="bias+relu")),
    ("hopper_scaled", scaled("block", 2100, 2100, 1024)),
    ("hopper_scaled", scaled("block", 30, 330, 784, gate="silu")),
    ("hopper_rounded", rounding("block", 300, 1000, 1100, min_m=3)),
    ("hopper_rounded", rounding("row", 19, 150, 17000, epilogue="bias")),
    ("mma_scaled", scaled("block", 70, 330, 1100, min_m=3)),
    ("mma_scaled", scaled("row", 70, 330, 272)),
]


@pytest.mark.parametrize(("space", "workload"), GPU_KERNELS, ids=str)
def test_the_spaces_compile_without_a_gpu(space, workload):
    target = generic_gpu(
        {"row": "sm_120", "block": "sm_89"}[workload.scaling] if "mma" in space else "sm_90a"
    )
    artifact = build(workload, target, *draw_kernels(space, workload, target, SEED, 1))
    assert artifact.binary.startswith(b"\x7fELF")
    read = {name for launch in artifact.launches for name in launch.arguments}
    assert read | {each.buffer for each in artifact.tensor_maps.values()} >= workload.operands.keys()


@pytest.mark.gpu
@pytest.mark.parametrize(("space", "workload"), GPU_KERNELS, ids=str)
def test_drawn_kernels(space, workload, gpu):
    if not SPACES[space].share(workload, gpu):
        pytest.skip(f"{space} has no kernels for {gpu.arch}")
    for candidate in draw_kernels(space, workload, gpu, SEED, 2):
        assert_computes_quantized(kernel_of(workload, gpu, build(workload, gpu, candidate)))


@pytest.mark.gpu
def test_block_scales_keep_invariance_and_the_wrong_ones_lose(gpu, monkeypatch):
    if gpu.arch != "sm_90a":
        pytest.skip("the fault is planted in a kernel for Hopper")
    sound = StagedScales.address
    workload = scaled("block", 40, 300, 1100, invariant=True, out_dtype="f32")
    with closing(RunnerClient(gpu)) as runner:
        for candidate in draw_kernels("hopper_scaled", workload, gpu, SEED, 2):
            found = runner.screen(workload, build(workload, gpu, candidate))
            assert found.status is Status.OK, found.error
        # Every stage then shares the first one's scales.
        monkeypatch.setattr(StagedScales, "address", lambda self, thread, _, *at: sound(self, thread, 0, *at))
        found = runner.screen(replace(workload, invariant=False), build(workload, gpu, candidate))
        assert found.status is Status.WRONG_RESULT and "on small-integer inputs" in found.error
