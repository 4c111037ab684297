"""The GPU's reference and baseline: on the host against NumPy, and on a GPU against each other."""

from contextlib import closing, nullcontext

import pytest
from host_gpu import host_gpu
from quantized import WEIGHT_FORMATS

from metasched import Experts, GroupedMatmul
from metasched.baselines import baselines_of
from metasched.kinds.grouped.gpu.reference import checker_cubin
from metasched.kinds.grouped.library import EachGroup, NumpyLibrary
from metasched.measure.harness import open_harness
from metasched.records import Timing
from metasched.workload.formats import format_of


def packed(name):
    """K ends inside a step of the packing where the format allows that."""
    form = format_of(name)
    return GroupedMatmul(5, 128, 3 * form.group if form.bits == 4 else 200, 2, "bf16", weights=name)


WORKLOADS = [
    Experts(range(1, 41), 64, 24, 4, 2, "bf16"),
    Experts(5, 40, 19, 3, 2, "bf16", "gpt-oss", layout="nn", interleaved=True, bias=True),
    *(Experts(1, 32, 32, 3, 2, "bf16", name) for name in ("gelu", "gelu_tanh", "clamped_silu(1,0.5,0)")),
    Experts(9, 256, 128, 2, 2, "bf16", weights="fp8:b128", scaling="block"),
    *(GroupedMatmul(range(1, 80), 24, 40, 5, "bf16", layout=layout) for layout in ("nt", "nn", "tn")),
    *map(packed, WEIGHT_FORMATS),
    GroupedMatmul(9, 16, 300, 2, "bf16", weights="fp8", scaling="row"),
    *(GroupedMatmul(range(2, 9), 136, 144, 3, "fp8", scaling=each) for each in ("tensor", "row", "block")),
]


def test_the_checks_compile():
    assert checker_cubin(WORKLOADS[-1], "sm_80").startswith(b"\x7fELF")


@pytest.fixture(scope="module", params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, gpu, tmp_path_factory):
    with (
        nullcontext(gpu) if request.param == "gpu" else host_gpu(tmp_path_factory.mktemp("kernels")) as found
    ):
        yield found


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
def test_the_libraries_agree_with_the_reference(workload, device):
    baselines = baselines_of(workload)
    with closing(open_harness(workload, device)) as harness:
        if device.model == "host":
            numpy = EachGroup("NumPy", workload, NumpyLibrary())
            assert [harness.check(numpy, case).fault for case in harness.cases] == [None, None]
        with closing(baselines.load(*baselines.default_calls(workload, device), workload, device)) as cublas:
            # cuBLAS rounds more often than a kernel may.
            for verdict in (each for case in harness.cases for each in harness.verdicts(cublas, case)):
                assert verdict.fault is None or (verdict.relative_error < 0.01 and "wrong" in verdict.fault)
            with closing(harness.timer(cublas, 1e-5, Timing.IN_CONTEXT, workload.rows[0])) as timer:
                assert timer.sample() > 0
