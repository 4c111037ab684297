"""Several devices behind one pool, and the choice among a cluster's."""

import os
import signal
import threading
from contextlib import closing
from dataclasses import replace

import pytest
from processes import children_of

import metasched
from metasched import Matmul, Status, TargetError, TuningError
from metasched.cluster.nodes import Facts, Node, choose_target
from metasched.measure import pools
from metasched.measure.runner_client import RunnerClient
from metasched.measure.runner_pool import MOST_ATTEMPTS, DeviceLost, LocalDevice, RunnerPool
from metasched.records import Role, VendorCall
from metasched.target import Target, generic_gpu

SMALL = Matmul(16, 12, 20)
XEON, EPYC = Target("cpu", "Intel Xeon", "avx512", 8), Target("cpu", "AMD EPYC", "avx2", 16)
A10, A100, H100 = (
    replace(generic_gpu(arch), model=f"NVIDIA {model}")
    for model, arch in [("A10", "sm_86"), ("A100", "sm_80"), ("H100", "sm_90a")]
)


def node(cpu, *gpus, cpus=8, compiles_cuda=True):
    return Node("id", "a node", cpus, len(gpus), Facts(cpu, gpus, {}, compiles_cuda, {}))


MIXED = [node(XEON, A10), node(XEON, A100, A100), node(EPYC, H100)]


@pytest.mark.parametrize(
    ("nodes", "asked", "chosen"),
    [
        ([node(XEON), node(EPYC, H100, H100)], "auto", H100),
        ([node(XEON), node(EPYC, cpus=0)], "auto", XEON),
        ([node(XEON, H100), node(XEON)], " CPU", XEON),
        ([node(XEON, A10, A100), node(XEON, H100)], "cuda", H100),
        (MIXED, "h100", H100),
        (MIXED, "NVIDIA A10", A10),
        (MIXED, "cuda:sm_80", A100),
        (MIXED, "epyc", EPYC),
        (MIXED, replace(A100, index=3), A100),
    ],
)
def test_a_clusters_target(nodes, asked, chosen):
    assert choose_target(asked, nodes) == chosen


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("auto", "several.*A10.*H100"),
        ("a10", "several"),
        ("B200", "no device.*Xeon"),
        ("cuda:1", "model's name"),
    ],
)
def test_an_unclear_target_lists_the_choices(asked, message):
    with pytest.raises(TargetError, match=message):
        choose_target(asked, MIXED)


def test_who_builds_for_what():
    nodes = [node(XEON), node(EPYC), node(XEON, H100, cpus=0), node(XEON, compiles_cuda=False)]
    assert [each.builds_for(XEON) for each in nodes] == [True, False, False, True]
    assert [each.builds_for(H100) for each in nodes] == [True, True, False, False]


def test_tasks_run_side_by_side_and_one_at_a_time_on_each_device(cpu):
    meeting, before = threading.Barrier(2, timeout=120), children_of(os.getpid())

    def meet(runner):
        meeting.wait()
        return runner

    with closing(RunnerPool()) as pool:
        runners = {RunnerClient(cpu), RunnerClient(cpu)}
        for runner in runners:
            pool.add(LocalDevice(runner))
        served = [future.result() for future in [pool.submit(meet) for _ in range(6)]]
    assert [set(served[first : first + 2]) for first in (0, 2, 4)] == [runners] * 3
    assert children_of(os.getpid()) == before


@pytest.mark.parametrize("broken", ["acquire", "run"])
def test_a_pool_gives_up_on_a_device_that_is_always_lost(broken, cpu, monkeypatch):
    attempts = []

    def lose(*_):
        attempts.append(broken)
        raise DeviceLost("unplugged")

    monkeypatch.setattr("metasched.measure.runner_pool._PAUSE_SECONDS", 0)
    monkeypatch.setattr(LocalDevice, "acquire", lambda _: None)
    monkeypatch.setattr(LocalDevice, broken, lose)
    with closing(RunnerPool()) as pool:
        pool.add(LocalDevice(RunnerClient(cpu)))
        with pytest.raises(TuningError, match=r"gave up.*unplugged"):
            pool.submit(id).result()
    assert len(attempts) == MOST_ATTEMPTS


def test_all_gpus_are_those_of_the_targets_model(monkeypatch):
    gpus = [replace(gpu, index=index) for index, gpu in enumerate([H100, A10, H100])]
    monkeypatch.setattr(pools, "local_gpus", lambda: gpus)
    monkeypatch.setattr(pools, "check_toolchain", lambda _: None)
    monkeypatch.setattr(pools, "device_memory_bytes", lambda gpu: 80 - gpu.index)
    meeting = threading.Barrier(2, timeout=120)
    with pools.local_pools(gpus[2], None, all_gpus=True) as here:
        asked = [here.runners.submit(lambda runner: (meeting.wait(), runner.target.index)[1]) for _ in "ab"]
        assert (sorted(each.result() for each in asked), here.runners.size, here.memory_bytes) == (
            [0, 2],
            2,
            78,
        )


def test_a_runner_killed_between_entry_and_race_costs_nothing(cpu):
    before, call = children_of(os.getpid()), VendorCall("NumPy", Role.DEFAULT)
    with closing(RunnerClient(cpu)) as runner:
        assert runner.enter(SMALL, "numpy", call).status is Status.OK
        (process,) = children_of(os.getpid()) - before
        os.kill(process, signal.SIGKILL)
        (entry,), _ = runner.race(SMALL, ["numpy"], 0.01, final=False)
    assert entry.vendor == call


@pytest.mark.gpu
def test_all_gpus(gpu, db):
    result = metasched.tune(Matmul(256, 256, 256, dtype="f16"), gpu, trials=12, db=db, all_gpus=True)
    assert (result.trials, result.best.provisional, result.baseline.name) == (12, False, "cuBLAS")
    assert result.best.strategy == ("evolutionary" if gpu.arch == "sm_90a" else "replay-trace")
