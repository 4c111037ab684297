"""A database, an export and a bundle that release 0.2 wrote, on an H200 and a CPU. Never regenerate them."""

import gzip
from contextlib import closing

import pytest
from folders import DATA

from metasched import Database, Status
from metasched.compiler.builder import Builder
from metasched.measure.runner_client import RunnerClient
from metasched.runtime.bundle import Bundle

PACKED, SCALED = "2..16x64x256 bf16 nt weights=int4:g128", "24x128x256 fp8 nt scaling=block"
FUSED, GROUPED = "4x64x128 bf16 nt norm=1e-05 gate=silu", "grouped 48x32x64 groups=4 bf16 nt"
EXPERTS = "experts 4x64x32 experts=8 top_k=2 bf16 nt clamped_silu interleaved bias weights=mxfp4"
ON_THE_GPU = {  # workload, space and microseconds
    (PACKED, "decode", 1.82),
    (SCALED, "hopper_scaled", 1.97),
    (FUSED, "gemv", 2.38),
    (GROUPED, "grouped_mma", 2.28),
    (EXPERTS, "grouped_mma", 2.71),
}
BUNDLED = ON_THE_GPU | {(FUSED, "cpu_dot", 6.38), (GROUPED, "cpu_grouped_dot", 6.09)}
BEST = BUNDLED | {
    (PACKED, "cpu_decode", 13.22),
    (SCALED, "cpu_packed_scaled", 32.98),
    (EXPERTS, "cpu_grouped_decode", 26.68),
}


def summaries(records):
    return {(str(each.workload), each.space, round(each.seconds * 1e6, 2)) for each in records}


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("released") / "tuning.db"
    path.write_bytes(gzip.decompress((DATA / "release_0.2.db.gz").read_bytes()))
    with Database(path) as opened:
        yield opened


@pytest.fixture(scope="module")
def bundled():
    bundle = Bundle(DATA / "release_0.2.zip")
    return [
        (each.best, bundle.artifact(each.best)) for target in bundle.targets for each in bundle.find(target)
    ]


def test_the_database_opens_whole(database):
    records = database.best_records()
    assert summaries(records) == BEST and len(database.trials()) == 20
    assert [database.best(record.workload, record.target) for record in records] == records


def test_the_export_imports_whole():
    with Database(":memory:") as new:
        done = new.import_records(DATA / "release_0.2.jsonl.gz")
        assert (done.problems, done.unverified, done.races) == ([], 0, 10)
        assert summaries(new.best_records()) == BEST


def test_the_bundle_opens_whole(bundled):
    assert summaries(record for record, _ in bundled) == BUNDLED
    assert all(artifact.binary.startswith(b"\x7fELF") for _, artifact in bundled)


def test_stored_and_bundled_kernels_pass_the_checks(database, bundled, target):
    if target.kind == "cuda" and target.arch != "sm_90a":
        pytest.skip("the records are for Hopper")
    kernels = [
        (each.workload, Builder().build(each.workload, each.target, each.space, each.decisions))
        for each in database.best_records(target=target.kind)
    ]
    assert len(kernels) == 5
    if target.arch in ("avx2", "avx512", "sm_90a"):  # the bundle's machine code runs on these
        kernels += [(each.workload, built) for each, built in bundled if each.target.kind == target.kind]
    with closing(RunnerClient(target)) as runner:
        assert {runner.screen(*kernel).status for kernel in kernels} == {Status.OK}
