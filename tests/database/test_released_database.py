"""A database that release 0.1 wrote, with real records of an H200 and of a CPU. Never regenerate it."""

import gzip
from contextlib import closing

import alembic.command
import alembic.config
import numpy as np
import pytest
import sqlalchemy as sa
from folders import DATA, ROOT
from oracle import assert_computes, kernel_of

from metasched import Database, Kernel, Matmul, Status
from metasched.compiler.builder import Builder
from metasched.measure.runner_client import RunnerClient

BEST = {  # id: workload, space, microseconds and speed-up
    2: ("4x768x2048 f16 nt", "gemv", 2.58, 2.70),
    4: ("16x4096x4096 bf16 nt", "hopper", 9.94, 1.37),
    5: ("1023x1023x1023 f16 nn", "hopper", 7.70, 3.42),
    8: ("32x32x32 f16 nn batch=4096", "mma", 7.15, 2.45),
    9: ("2048x3072x768 bf16 nt bias+gelu", "hopper", 20.48, 1.06),
    11: ("2048x2048x2048 f32 nn", "fma", 352.86, 0.97),
    13: ("37x50x29 bf16 tn batch=3 bias+silu accumulate ldc=56", "cpu_packed", 110.42, 1.93),
    16: ("1..16x48x64 f32 nt", "cpu_dot", 15.11, 0.69),
    17: ("T_softmax_norm(f32[12x64]) #aa9011", "rules", 27.40, 0.43),
}


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("released") / "tuning.db"
    path.write_bytes(gzip.decompress((DATA / "release_0.1.db.gz").read_bytes()))
    with Database(path) as opened:
        yield opened


def rebuilt(record):
    return Builder().build(record.workload, record.target, record.space, record.decisions)


def test_it_opens_whole(database):
    records = database.best_records()
    assert {
        r.id: (str(r.workload), r.space, round(r.seconds * 1e6, 2), round(r.speedup, 2)) for r in records
    } == BEST
    assert len(database.trials()) == 18
    # Keys are made afresh here, so a change to how they are made would lose the record.
    assert [database.best(record.workload, record.target) for record in records] == records


@pytest.mark.parametrize("trial", BEST)
def test_its_best_records_build_and_on_a_cpu_are_right(trial, database, cpu):
    record = database.trial(trial)
    artifact = rebuilt(record)
    if record.target.kind == "cuda":
        assert artifact.binary.startswith(b"\x7fELF")
    elif isinstance(record.workload, Matmul):
        assert_computes(kernel_of(record.workload, cpu, artifact))
    else:
        x = np.random.default_rng(0).random((12, 64), np.float32)
        softmax = Kernel.from_artifact(record.workload, cpu, artifact, record)(x)
        np.testing.assert_allclose(softmax, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.gpu
def test_its_gpu_records_are_right(database, gpu):
    if gpu.arch != "sm_90a":
        pytest.skip("the records are for Hopper")
    with closing(RunnerClient(gpu)) as runner:
        for record in database.best_records(target="cuda"):
            assert runner.screen(record.workload, rebuilt(record)).status is Status.OK


def test_it_can_be_read_by_someone_who_may_not_upgrade_it(tmp_path):
    paths = [tmp_path / name for name in ("read-only.db", "upgraded.db")]
    paths[0].write_bytes(gzip.decompress((DATA / "release_0.1.db.gz").read_bytes()))
    config = alembic.config.Config()
    config.set_main_option("script_location", str(ROOT / "database/migrations"))
    with sa.create_engine(f"sqlite:///{paths[0]}").begin() as config.attributes["connection"]:
        alembic.command.upgrade(config, "0003")
    paths[1].write_bytes(content := paths[0].read_bytes())
    with Database(f"sqlite:///file:{paths[0]}?mode=ro&uri=true") as old, Database(paths[1]) as new:
        records = new.best_records()
        assert old.best_records() == records
        races = [[each.latest_race(best.workload, best.target) for best in records] for each in (old, new)]
    assert races[0] == races[1] and any(races[0])
    assert paths[0].read_bytes() == content != paths[1].read_bytes()


def test_its_export_imports_whole(tmp_path):
    (tmp_path / "released.db").write_bytes(gzip.decompress((DATA / "release_0.1.db.gz").read_bytes()))
    with Database(tmp_path / "released.db") as released, Database(tmp_path / "new.db") as new:
        done = new.import_records(DATA / "release_0.1.jsonl.gz")
        assert (done.problems, done.unverified) == ([], 0) and done.races > 0
        assert [(each.decisions, each.seconds) for each in new.best_records()] == [
            (each.decisions, each.seconds) for each in released.best_records()
        ]
