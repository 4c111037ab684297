"""Products with a gate, a norm or constant weights: their kernels, their checks and their baselines."""

from contextlib import closing
from dataclasses import replace

import pytest
from drawing import draw_kernels, spaces_for
from oracle import assert_computes, build, kernel_of
from quantized import assert_computes_quantized

import metasched
from metasched import InputError, Matmul, Status
from metasched.baselines import baselines_of
from metasched.baselines.cuda_c import support_cubin
from metasched.kinds.matmul.gpu_harness import checks_cubin
from metasched.measure.harness import open_harness
from metasched.runtime.executable import load_executable
from metasched.runtime.kernel import Kernel
from metasched.shape_files import read_shapes
from metasched.spaces import SPACES
from metasched.target import generic_gpu
from metasched.workload import workload_from_description


def layer(m, n, k, **fields):
    return Matmul(m, n, k, **{"dtype": "bf16", "layout": "nt"} | fields)


BOTH = layer(4, 72, 256, dtype="f32", gate="silu", norm=1e-5, min_m=1)
WORKLOADS = [
    BOTH,
    layer(3, 520, 1096, gate="gelu_tanh", norm=1e-6, epilogue="bias+mul", constant=True),
    layer(37, 51, 43, dtype="f16", gate="relu", norm=1e-3, lda=45, accumulate=True),
    layer(3, 40, 256, weights="int4:g32", gate="silu", norm=1e-5),
    layer(5, 136, 256, dtype="fp8", scaling="block", gate="gelu"),
]
LARGE = [
    layer(16, 1792, 2048, gate="silu", norm=1e-5, constant=True, min_m=1),
    layer(600, 1000, 520, dtype="f16", gate="gelu", epilogue="add", constant=True, min_m=65),
    layer(40, 520, 264, norm=1e-5),  # without a gate, `mma` takes it too
]


def faults(harness, artifact, workload, target):
    with closing(load_executable(artifact, workload, target)) as executable:
        return [fault for case in harness.cases if (fault := harness.check(executable, case).fault)]


def check_every_space(workload, target, count):
    assert spaces_for(workload, target)
    with closing(open_harness(workload, target)) as harness:
        for space in spaces_for(workload, target):
            for candidate in draw_kernels(space, workload, target, 0, count if "hopper" in space else 1):
                artifact = build(workload, target, candidate)
                assert not faults(harness, artifact, workload, target), (space, candidate.decisions)
            kernel = kernel_of(workload, target, artifact)
            (assert_computes_quantized if workload.quantized else assert_computes)(kernel)


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
def test_every_space_that_fuses(workload, target):
    check_every_space(workload, target, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("workload", LARGE, ids=str)
def test_kernels_with_many_tiles(workload, gpu):
    check_every_space(workload, gpu, 6)


@pytest.mark.parametrize(
    ("arch", "space"), [("sm_90a", "hopper"), ("sm_80", "gemv"), ("sm_75", "cuda_cores")]
)
def test_cuda_spaces_compile_without_a_gpu(arch, space):
    workload, target = WORKLOADS[1], generic_gpu(arch)
    artifact = build(workload, target, *draw_kernels(space, workload, target, 0, 1))
    assert len(artifact.launches) == 1 + (space == "hopper")  # whose norm is a kernel beside it
    assert all(each.dependent == (arch == "sm_90a") for each in artifact.launches)


def test_the_support_kernels_compile():
    with_norm, with_scales = (checks_cubin(WORKLOADS[place], "sm_90a") for place in (1, 4))
    assert b"inverse_rms" in with_norm and b"scale_rows" in with_norm and b"fill_scale" in with_scales
    assert support_cubin("baselines/rms_norm.cu", WORKLOADS[1], (), "sm_90a", VECTOR=8).startswith(b"\x7fELF")


@pytest.mark.parametrize("other", [{"gate": "gelu"}, {"norm": 1e-6}], ids=str)
def test_the_checks_tell_fusions_apart(other, target):
    wrong = replace(BOTH, **other)
    artifact = build(wrong, target, *draw_kernels(spaces_for(wrong, target)[0], wrong, target, 0, 1))
    with closing(open_harness(BOTH, target)) as harness:
        assert faults(harness, artifact, BOTH, target)


@pytest.mark.parametrize("workload", [BOTH, replace(BOTH, epilogue="mul+bias", lda=260, min_m=None)], ids=str)
def test_the_unfused_calls_compute_the_same(workload, target):
    baselines = baselines_of(workload)
    calls = baselines.default_calls(workload, target) + [baselines.pytorch_call(workload)] * (
        target.kind == "cpu"
    )
    for call in calls:
        with closing(open_harness(workload, target)):  # it makes the GPU's context current
            assert_computes(Kernel(workload, target, baselines.load(call, workload, target), None, None))


def test_tuned_stored_and_bundled(target, db, tmp_path):
    workload = replace(BOTH, min_m=2, constant=True)
    result = metasched.tune(workload, target, trials=1, db=db)
    assert result.best.status is Status.OK and result.race.entries[1:]
    metasched.bundle(tmp_path / "kernels.zip", db=db)
    assert_computes(metasched.load(workload, target, db=tmp_path / "kernels.zip"))


def test_only_spaces_that_name_a_fusion_take_it():
    assert "mma" in spaces_for(LARGE[2], generic_gpu("sm_90a"))
    assert "mma" not in spaces_for(WORKLOADS[1], generic_gpu("sm_80"))
    assert "hopper" not in spaces_for(WORKLOADS[2], generic_gpu("sm_90a"))  # `up` would need a copy


def test_only_constant_weights_are_loaded_early():
    target, workload = generic_gpu("sm_90a"), LARGE[0]
    sketches = SPACES["hopper"].sketches(workload, target)
    assert all(0 not in each.choices["pdl"] and 0 not in each.choices["preload"] for each in sketches)
    (kernel,) = draw_kernels("hopper", workload, target, 0, 1)
    assert "constant" in kernel.space.reject(replace(workload, constant=False), target, kernel.decisions)


def test_the_fields(tmp_path):
    workload = layer(1, 8, 16, gate="Swish", norm=1e-5, constant=True)
    assert list(workload.operands) == ["a", "b", "c", "up", "norm"] and workload.flops == 512
    assert str(workload) == "1x8x16 bf16 nt norm=1e-05 gate=silu constant"
    assert workload_from_description(workload.describe(defaults=False)) == workload
    assert workload.symbol != replace(workload, norm=1e-6).symbol
    (file := tmp_path / "shapes.csv").write_text(
        "m,n,k,dtype,layout,gate,norm,constant\n1,8,16,bf16,nt,silu,1E-05,yes"
    )
    assert [row.workload for row in read_shapes(file)] == [workload]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gate": "bias"}, "unknown gate"),
        ({"norm": True}, "epsilon"),
        ({"norm": 0}, "epsilon"),
        ({"gate": "silu", "layout": "nn"}, "layout nt"),
        ({"gate": "silu", "dtype": "int8"}, "floating-point"),
        ({"gate": "silu", "dtype": "fp8"}, "scaling block"),
        ({"norm": 1e-5, "dtype": "fp8"}, "fp8"),
        ({"norm": 1e-5, "invariant": True}, "invariant"),
    ],
)
def test_bad_fields(fields, message):
    with pytest.raises(InputError, match=message):
        layer(1, 8, 16, **fields)
