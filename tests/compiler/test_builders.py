"""Builder processes, the kernel cache, and the spaces' promises about their kernels."""

import os
import re
import signal

import pytest
from oracle import assert_computes, build, kernel_of
from processes import children_of, survivors

import metasched
from metasched import BuildError, Matmul
from metasched.compiler.cache import DiskCache
from metasched.hardware import resolve_target
from metasched.spaces import SPACES
from metasched.target import generic_gpu
from metasched.workers.builder_pool import BuilderPool

WORKLOAD = Matmul(20, 24, 28)
HOPPER = generic_gpu("sm_90a")


def test_builders_stay_warm_and_the_cache_mends_itself(cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("METASCHED_CACHE", str(tmp_path))
    first, second, third = (
        (WORKLOAD, cpu, c.space.name, c.decisions) for c in metasched.sample(WORKLOAD, cpu, 3)
    )
    others = children_of(os.getpid())
    with BuilderPool(1) as pool:
        artifact = pool.submit(*first).result()
        (entry,) = DiskCache().folder.iterdir()
        (builder,) = children_of(os.getpid()) - others
        with pytest.raises(BuildError, match="not built in"):
            pool.submit(WORKLOAD, cpu, "unknown", {}).result()
        pool.submit(*second).result()
        assert children_of(os.getpid()) - others == {builder}
        os.kill(builder, signal.SIGKILL)
        assert not survivors({builder})
        assert pool.submit(*third).result().binary

    with BuilderPool(1) as pool:
        assert pool.submit(*first).result() == artifact
        assert children_of(os.getpid()) == others
        entry.write_bytes(entry.read_bytes()[:-20])
        assert_computes(kernel_of(WORKLOAD, cpu, pool.submit(*first).result()))
    DiskCache().trim(entry.stat().st_size)
    assert list(DiskCache().folder.iterdir()) == [entry]


def test_cpu_kernels_need_no_linker(cpu, monkeypatch):
    monkeypatch.setenv("PATH", "")
    artifact = build(WORKLOAD, cpu, *metasched.sample(WORKLOAD, cpu, 1))
    assert artifact.format == "ll"
    assert_computes(kernel_of(WORKLOAD, cpu, artifact))


def test_hopper_kernels_use_tma_and_wgmma():
    workload = Matmul(4096, 4096, 4096, dtype="bf16", layout="nt")
    source = build(workload, HOPPER, *metasched.sample(workload, HOPPER, 1, spaces=["hopper"])).source
    assert "cp.async.bulk.tensor" in source
    assert re.search(r"wgmma\.mma_async\S*\.f32\.bf16\.bf16", source)


@pytest.mark.parametrize("dtype", ["f16", "int8", "fp8"])
def test_every_wgmma_width_that_the_space_allows_compiles(dtype):
    workload, space = Matmul(512, 512, 512, dtype=dtype, layout="nt"), SPACES["hopper"]
    kernels = [
        {"swap": 0, "consumers": 1, "blocks": 1, "tile_columns": width} for width in (24, 40, 224, 240, 256)
    ]
    allowed = [decisions for decisions in kernels if not space.reject(workload, HOPPER, decisions)]
    assert [each["tile_columns"] for each in allowed] == (
        [24, 224] if dtype == "int8" else [24, 40, 224, 240, 256]
    )
    for decisions in allowed:
        assert space.program(workload, HOPPER, decisions).tensor_maps


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_75", "cuda:sm_80", "cuda:sm_90a"])
@pytest.mark.parametrize(
    "workload",
    [
        Matmul(1, 1, 1, dtype="f16"),
        Matmul(1, 2**30, 1, dtype="int8"),
        Matmul(2, 1, 2**28, dtype="f64"),
        Matmul(1, 2, 3, batch=2**29),
    ],
    ids=str,
)
def test_extreme_workloads_have_kernels_that_compile(workload, target):
    device = resolve_target(target, allow_absent=True)
    assert build(workload, device, *metasched.sample(workload, device, 1)).binary


@pytest.mark.parametrize(
    ("space", "workload"),
    [
        ("cpu_packed", Matmul(2, 3, 4)),
        ("hopper", Matmul(8, 8, 8, dtype="f16")),
        ("mma", Matmul(8, 8, 8, dtype="f16")),
    ],
)
def test_different_decisions_give_different_kernels(space, workload, cpu):
    """Small shapes are where choices stop mattering."""
    target = cpu if space == "cpu_packed" else HOPPER
    candidates = metasched.sample(workload, target, 30, spaces=[space])
    programs = [SPACES[space].lower(workload, target, each.decisions, "kernel") for each in candidates]
    kernels = {(program.functions["kernel"].script(), str(program.tensor_maps)) for program in programs}
    assert len(kernels) == len(candidates) > 1
