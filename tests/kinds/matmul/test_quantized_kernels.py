"""Kernels for packed weights and scaled fp8: against NumPy, with planted faults, and as users call them."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from drawing import draw_kernels, spaces_for
from oracle import build, kernel_of, make_operands
from quantized import WEIGHT_FORMATS, assert_computes_quantized, draw_weight, ragged_k
from untimed import won_by_the_library

import metasched
from metasched import InputError, Matmul, Status
from metasched.baselines import baselines_of
from metasched.codegen.emit import u32
from metasched.codegen.packed_decoders import Decoder
from metasched.codegen.packed_fragments import PackedRegisters
from metasched.hardware import host_cpu
from metasched.kinds.matmul.spaces.quantized import cpu_decode
from metasched.spaces import SPACES
from metasched.target import generic_gpu

SEED = int(os.environ.get("METASCHED_TEST_SEED", "0"))
INT4 = Matmul(3, 40, 256, dtype="bf16", layout="nt", weights="int4:g32")
EXTRAS = [
    {"min_m": 1},
    {"epilogue": "bias+silu", "dtype": "f16"},
    {"accumulate": True, "out_dtype": "f32"},
    {"min_m": 2, "epilogue": "mul", "dtype": "f16", "lda": 1001, "ldc": 1003},
]


def packed(name, m, n, k, extras):
    return Matmul(m, n, k, **{"dtype": "bf16", "layout": "nt", "weights": name} | extras)


def scaled(scaling, m, n, k, **extras):
    return Matmul(m, n, k, dtype="fp8", layout="nt", scaling=scaling, **extras)


WORKLOADS = [
    *(
        packed(name, (11, 2, 5)[index % 3], 150, ragged_k(name), EXTRAS[index % 4])
        for index, name in enumerate(WEIGHT_FORMATS)
    ),
    scaled("row", 7, 150, 264, min_m=1, epilogue="bias"),
    scaled("block", 7, 150, 264, min_m=1),
]


def check(runner, workload, target, count):
    spaces = spaces_for(workload, target)
    assert spaces
    for space in spaces:
        for candidate in draw_kernels(space, workload, target, SEED + workload.k, count):
            artifact = build(workload, target, candidate)
            found = runner.screen(workload, artifact)
            assert found.status is Status.OK, f"{workload!r} {space} {candidate.decisions}: {found.error}"
            assert_computes_quantized(kernel_of(workload, target, artifact))


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
def test_every_format_in_every_space(workload, device, runner):
    check(runner, workload, device, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(SEED, SEED + 32))
def test_drawn_decode_kernels(seed, gpu):
    chance, name = random.Random(seed), WEIGHT_FORMATS[seed % 8]
    m, n = chance.choice((2, 8, 16, 17, 70, 300)), chance.choice((1, 40, 512, 1000))
    extras = {key: value for key, value in chance.choice(EXTRAS).items() if key != "lda"}
    k = chance.choice((ragged_k(name) - 256, ragged_k(name) + 2048, 4096))
    workload = packed(name, m, n, k, extras | {"dtype": ("bf16", "f16")[seed // 8 % 2]})
    for candidate in draw_kernels("decode", workload, gpu, seed, 2):
        assert_computes_quantized(kernel_of(workload, gpu, build(workload, gpu, candidate)), seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(SEED, SEED + 16))
def test_drawn_kernels_for_many_rows(seed, gpu):
    """`mma_unpacked` is for other GPUs than Hopper, but runs there too."""
    chance, name = random.Random(seed), WEIGHT_FORMATS[seed % 8]
    m, n = chance.choice((2, 16, 70, 300, 600)), chance.choice((1, 40, 512, 3000))
    extras = {key: value for key, value in chance.choice(EXTRAS).items() if not key.startswith("ld")}
    k = chance.choice((ragged_k(name) - 256, ragged_k(name) + 1024))
    workload = packed(name, m, n, k, extras | {"dtype": ("bf16", "f16")[seed // 8 % 2]})
    spaces = ["hopper_packed", ("hopper_unpacked", "mma_unpacked")[seed % 3 > 0]]
    for space in spaces if gpu.arch == "sm_90a" else ["mma_unpacked"]:
        (candidate,) = draw_kernels(space, workload, gpu, seed, 1)
        assert_computes_quantized(kernel_of(workload, gpu, build(workload, gpu, candidate)), seed)


@pytest.mark.parametrize(
    "workload",
    [replace(INT4, min_m=1, epilogue="bias"), scaled("row", 64, 256, 384), scaled("block", 64, 256, 384)],
    ids=str,
)
def test_the_baselines_compute_the_same_product(workload, device, runner):
    if workload.in_type.scaled and device.kind == "cuda" and device.sm != 90:
        pytest.skip("cuBLASLt has these scaling modes on Hopper only")
    for call in baselines_of(workload).default_calls(workload, device):
        found = runner.screen(workload, call)
        assert found.status is Status.OK, f"{call.name}: {found.error}"


# For each fault and device: the function to replace, and what to make of its arguments.
FAULTS = {
    "swapped nibbles": {
        "cpu": (cpu_decode, "code_value", lambda form, word, shift: (form, word, shift ^ 4)),
        "cuda": (Decoder, "pair", lambda self, word, index, zero: (self, word, index ^ 2, zero)),
    },
    "a zero point off by one": {
        "cpu": (cpu_decode, "group_scale", lambda form, word, shift: (form, word ^ u32(1), shift)),
        "cuda": (Decoder, "zero_point", lambda self, word, lower: (self, word ^ u32(1), lower)),
    },
    "a scale from the next group": {
        "cpu": (cpu_decode, "scale_in_step", lambda *given: (*given[:-1], 1 - given[-1])),
        "cuda": (PackedRegisters, "group", lambda *given: (*given[:-1], 1 - given[-1])),
    },
}


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_lose(fault, device, runner, monkeypatch):
    # MXFP4 has no zero points, so there the scale alone is wrong.
    workload = replace(INT4, m=1, weights="mxfp4" if "scale" in fault else "int4:g32")
    owner, name, spoil = FAULTS[fault][device.kind]
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: sound(*spoil(*given)))
    wgmma = ["hopper_packed"] * (device.arch == "sm_90a")
    for space in ["cpu_decode"] if device.kind == "cpu" else ["decode", "mma_unpacked", *wgmma]:
        (candidate,) = draw_kernels(space, workload, device, SEED, 1)
        found = runner.screen(workload, build(workload, device, candidate))
        assert found.status is Status.WRONG_RESULT and "on small-integer inputs" in found.error, space


@pytest.mark.parametrize(
    "workload",
    [packed("int4:g32", 40, 40, 1120, {"out_dtype": "f32"}), scaled("row", 40, 40, 1104, out_dtype="f32")],
    ids=str,
)
def test_invariant_kernels_give_a_row_the_same_bits(workload, device):
    arrays, found = make_operands(workload), set()
    if workload.weights:
        arrays["b"] = draw_weight(workload.weights, workload.n, workload.k)[0]
    for least, m in ((None, 1), (3, 40)):
        part = replace(workload, min_m=least, m=m, invariant=True)
        (space,) = spaces_for(part, device)
        given = {name: arrays[name] for name in arrays.keys() - {"c"}}
        given |= {name: given[name][-m:].copy() for name in given.keys() & {"a", "scale_a"}}
        for candidate in draw_kernels(space, part, device, SEED, 1 if m == 1 else 2):
            found.add(kernel_of(part, device, build(part, device, candidate))(**given)[-1].tobytes())
    assert len(found) == 1


def test_plain_and_quantised_spaces_keep_to_their_own():
    for target in (host_cpu(), generic_gpu("sm_75"), generic_gpu("sm_80"), generic_gpu("sm_90a")):
        for workload in (*WORKLOADS, replace(INT4, weights=None), scaled("tensor", 8, 64, 64)):
            names = spaces_for(workload, target)
            assert len(spaces_for(replace(workload, invariant=True), target)) == 1
            assert names and all(SPACES[name].quantized == workload.quantized for name in names)


@pytest.mark.parametrize(
    ("space", "arch", "workload"),
    [
        *(
            ("decode", ("sm_80", "sm_90a", "sm_89", "sm_120")[i // 2], each)
            for i, each in enumerate(WORKLOADS[:8])
        ),
        *(("hopper_packed", "sm_90a", WORKLOADS[index]) for index in (2, 4, 7)),
        ("hopper_unpacked", "sm_90a", replace(WORKLOADS[3], gate="silu")),
        ("mma_unpacked", "sm_80", WORKLOADS[5]),
        ("cuda_cores_quantized", "sm_75", WORKLOADS[4]),
        ("cuda_cores_quantized", "sm_90a", WORKLOADS[-1]),
        ("hopper_row_scaled", "sm_90a", WORKLOADS[-2]),
    ],
    ids=str,
)
def test_cuda_spaces_compile_without_a_gpu(space, arch, workload):
    target = generic_gpu(arch)
    artifact = build(workload, target, *draw_kernels(space, workload, target, SEED, 1))
    assert artifact.binary.startswith(b"\x7fELF")
    read = {name for launch in artifact.launches for name in launch.arguments}
    read |= {each.buffer for each in artifact.tensor_maps.values()}
    assert read >= workload.operands.keys() - {"a", "b"}


@pytest.mark.parametrize(
    ("arch", "m", "space"),
    [
        ("sm_90a", 1, "decode"),
        ("sm_90a", 64, "hopper_packed"),
        ("sm_80", 64, "decode"),
        ("sm_80", 256, "mma_unpacked"),
    ],
)
def test_the_default_kernel_comes_from_the_space_that_suits_m(arch, m, space):
    workload, target = packed("int4:g128", m, 1024, 1024, {}), generic_gpu(arch)
    assert max(spaces_for(workload, target), key=lambda name: SPACES[name].share(workload, target)) == space


def test_unpacked_weights_are_never_taken_for_constant():
    workload, target = packed("int8", 1024, 256, 256, {"constant": True}), generic_gpu("sm_90a")
    (kernel,) = draw_kernels("hopper_unpacked", workload, target, SEED, 1)
    assert "constant" in kernel.space.reject(workload, target, kernel.decisions | {"pdl": 1, "preload": 2})


def test_a_loaded_kernel_takes_its_own_packed_weights_and_no_others(device, db):
    workload = replace(INT4, weights="int4:g64", min_m=1)
    won_by_the_library(workload, device, db)
    kernel, (weight, values) = metasched.load(workload, device, db), draw_weight("int4:g64", 40, 256)
    assert kernel.record is not None, "a library that was given decoded weights is no implementation"

    x, place = torch.randn(2, 256).bfloat16(), device.kind
    expected = x.double() @ torch.from_numpy(values).T
    for given in (weight.to(place), weight.to(place).data):
        torch.testing.assert_close(kernel(x.to(place), given).cpu().double(), expected, rtol=2**-8, atol=1e-4)
    # The first has data of the same shape.
    for other in (draw_weight("int4:g64", 41, 256)[0], draw_weight("nvfp4", 40, 256)[0]):
        with pytest.raises(InputError, match=r"and this kernel takes int4:g64 \[40, 256\]"):
            kernel(x.to(place), other.to(place))
    with pytest.raises(InputError, match=r"b must be int4:g64 \[40, 256\] from metasched\.pack"):
        kernel(x.to(place), torch.from_numpy(values.astype(np.float32)).to(place))
