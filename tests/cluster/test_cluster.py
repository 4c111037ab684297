"""Tuning on a real Ray cluster of several nodes, on this machine's loopback address."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import witness
from planted import FAULTS
from processes import command_of, survivors, wait_for
from ray_cluster import ENVIRONMENT, Cluster
from witness import WORKLOAD, kill_once, read_notes, watched_space, watching_devices

import metasched
from metasched import Database, InputError, Matmul, Status, TargetError, Tuner, TuningError
from metasched.cluster.connection import connected
from metasched.measure.runner_pool import RunnerPool

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="its nodes differ in their threads")


@pytest.fixture(scope="module")
def started():
    with mock.patch.dict(os.environ, ENVIRONMENT), Cluster() as cluster:
        cluster.add_nodes({"threads": 2, "cpus": 2, "gpus": 1}, {}, {})
        yield cluster


@pytest.fixture
def cluster(started):
    """A head; node 1, with two threads and a GPU in name only; and two nodes with one thread."""
    started.add_nodes(*[{}] * (4 - len(started.alive)))
    return started


def test_two_drivers_never_share_a_device_and_nothing_compiles_beside_a_kernel(cluster, tmp_path):
    command = [sys.executable, witness.__file__, cluster.address, tmp_path, "second", "--db=x://u:secret@h"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as second:
        try:
            result = witness.tune_beside_another(cluster.address, tmp_path, "first")
            assert (result.trials, second.communicate(timeout=300)[0]) == (12, "12\n")
        finally:
            second.kill()
    assert (result.target.cores, result.baseline.name, result.best.provisional) == (2, "NumPy", False)

    notes = sorted(read_notes(tmp_path), key=lambda note: note["start"])
    assert {note["node"] for note in notes} == {1}
    overlaps = {
        (a["activity"], b["activity"]) for a, b in itertools.combinations(notes, 2) if b["start"] < a["end"]
    }
    assert overlaps <= {("build", "build")}
    turns = itertools.groupby(note["driver"] for note in notes if note["activity"] == "measure")
    assert len(list(turns)) > 2

    import ray

    assert not ray.is_initialized()
    assert not survivors({pid for pid in cluster.nodes[1].pids if "worker_main" in command_of(pid)})
    with connected(cluster.address):
        assert {lease["state"] for lease in ray.util.placement_group_table().values()} == {"REMOVED"}
        assert {job["Entrypoint"] for job in ray._private.state.jobs()} == {"metasched"}


def test_the_target_comes_from_the_cluster(cluster, db, cpu):
    on_terminate = signal.getsignal(signal.SIGTERM)
    with ExitStack() as resources:
        with (
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
            mock.patch("ray._private.services.node_ip_address_from_perspective") as socket_to_public_address,
        ):
            resources.enter_context(connected(cluster.address.replace("127.0.0.1", "localhost")))
        assert not socket_to_public_address.called
        assert signal.getsignal(signal.SIGTERM) == on_terminate

        with pytest.raises(TargetError, match=r"several.*1 thread.*2 threads"):
            Tuner("cpu", db, ray=cluster.address)
        with pytest.raises(TargetError, match=r"no device for 'cuda'.*GPUs cannot be used"):
            Tuner("cuda", db, ray=cluster.address)
        with mock.patch("metasched.cluster.on_node.generator_fingerprint", lambda: "modified"):
            with pytest.raises(TargetError, match=r"it has none.*this machine \S+modified; install the same"):
                Tuner("auto", db, ray=cluster.address)
        with pytest.raises(InputError, match="is connected to the Ray cluster at"):
            Tuner("cpu", db, ray="127.0.0.1:1")
        assert not os.path.exists(db)

        with Tuner("2 threads", db, ray="auto") as tuner:
            assert tuner.target == replace(cpu, cores=2)
            with pytest.raises(InputError, match="GiB"):
                tuner.tune(Matmul(400_000, 400_000, 8))


def test_a_gpu_is_held_by_one_runner_at_a_time(cluster, cpu):
    """Ray only counts GPUs, so a CPU's runner can stand in for the GPU's."""
    with connected(cluster.address), closing(RunnerPool()) as first, closing(RunnerPool()) as second:
        import ray

        from metasched.cluster.device import RayDevice
        from metasched.cluster.nodes import Node

        node = Node(cluster.nodes[1].id, "the node", cpus=1, gpus=1, facts=None)
        devices = [RayDevice(node, replace(cpu, cores=2), None, on_gpu=True) for _ in range(2)]
        first.add(devices[0])
        second.add(devices[1])

        def whereabouts(runner):
            return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"], os.getpid()

        *seen, actor = first.submit(whereabouts).result(300)
        waiting = second.submit(whereabouts)
        wait_for(lambda: "PENDING" in [each["state"] for each in ray.util.placement_group_table().values()])
        assert seen == [os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0], "2"]
        assert not waiting.done()
        devices[0].idle_seconds = 0
        assert first.submit(whereabouts).result(300)[2] == actor
        assert waiting.result(300)[2] != actor
        assert not survivors({actor})


ENDLESS_DRIVER = """
import signal, sys, threading, metasched
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
address, marker = sys.argv[1:]
with metasched.Tuner("2 threads", ":memory:", ray=address) as tuner:
    tuner._pools.runners.submit(lambda _: (open(marker, "w"), threading.Event().wait())).result()
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_stopped_driver_frees_its_device(stop, cluster, tmp_path):
    command = [sys.executable, "-c", ENDLESS_DRIVER, cluster.address, tmp_path / "measuring"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as driver:
        try:
            wait_for((tmp_path / "measuring").exists, 300)
            (runner,) = {pid for pid in cluster.nodes[1].pids if "runner:Runner" in command_of(pid)}
            driver.send_signal(stop)
            assert driver.wait(60) == -stop
        finally:
            driver.kill()
    assert not survivors({runner}, patience=60)
    with connected(cluster.address):
        import ray

        wait_for(lambda: {each["state"] for each in ray.util.placement_group_table().values()} == {"REMOVED"})


def test_dying_workers_and_nodes_cost_no_trial(cluster, db, tmp_path, monkeypatch, capfd):
    folder, calls, reported = str(tmp_path), itertools.count(), []
    doomed = cluster.alive[2:]

    def then_die(name, task, runner):
        result = task(runner)
        kill_once(folder, name, os.getpid())
        return result

    def then_hang(task, runner):
        task(runner)
        (tmp_path / f"hanging {os.getpid()}").touch()
        threading.Event().wait()

    def replace_both_nodes():
        wait_for(lambda: len(list(tmp_path.glob("hanging*"))) == 2, 300)  # so they measure side by side
        for node in doomed:
            node.kill()
        cluster.add_nodes({})

    def alter(device, task):
        if isinstance(task.args[-1], partial):  # inside the call that sets the timing
            return partial(then_die, "killed a race", task)
        if not (tmp_path / "killed a trial").exists():
            return partial(then_die, "killed a trial", task) if next(calls) else task
        if len(reported) >= 6 and all(node in cluster.alive for node in doomed):
            return partial(then_hang, task)
        return task

    def note(progress):
        reported.extend([progress.trial.id] if progress.trial else [])

    space = watched_space(folder, "only", 10, ["none", "illegal address", "no build"], fatal=3)
    (outage := threading.Thread(target=replace_both_nodes, daemon=True)).start()
    with watching_devices(folder, "only", alter), Tuner("1 thread", db, ray=cluster.address) as tuner:
        result = tuner.tune(WORKLOAD, trials=12, spaces=[space], progress=note)
        outage.join()
        trials = tuner.database.trials()
        assert {path.name for path in tmp_path.glob("killed*")} == {
            f"killed a {what}" for what in ("build", "trial", "race")
        }
        assert sorted((FAULTS[r.decisions["fault"]], r.decisions["copy"], r.status) for r in trials) == [
            ("illegal address", 0, Status.CRASH),
            ("no build", 0, Status.BUILD_ERROR),
            *(("none", copy, Status.OK) for copy in range(10)),
        ]
        assert reported == [record.id for record in trials]
        assert (result.new_trials, result.best.provisional, tuner.database.stats()[0].races) == (12, False, 1)
        notes = read_notes(folder)
        assert {each["node"] for each in notes} == {node.number for node in (*doomed, cluster.alive[-1])}
        assert capfd.readouterr().out == ""

        built_in = tuner.tune(Matmul(24, 24, 24), trials=2, spaces=["cpu_packed"])
        assert (built_in.best.space, built_in.target.cores) == ("cpu_packed", 1)

        monkeypatch.setattr("metasched.cluster.pools.PATIENCE_SECONDS", 0)
        cluster.alive[-1].kill()
        with pytest.raises(TuningError, match=r"no node is left.*the same command resumes"):
            tuner.tune(WORKLOAD, trials=13)
        assert tuner.database.trials(WORKLOAD) == trials


@pytest.mark.parametrize("address", ["", "local", "head", "ray://127.0.0.1:10001", "127.0.0.1:99999", 6379])
def test_what_is_no_address_is_refused(address, db):
    with pytest.raises(InputError, match="HOST:PORT"):
        metasched.tune(WORKLOAD, db=db, ray=address)
    assert not Database.exists(db)


def test_an_address_without_a_cluster_is_refused(db):
    with socket.socket() as unused, mock.patch.dict(os.environ, ENVIRONMENT):
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="no Ray cluster answers"):
            Tuner("cpu", db, ray=f"127.0.0.1:{unused.getsockname()[1]}")


def test_a_missing_extra_is_named(db, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(metasched.MetaschedError, match=r"\[ray\]"):
        Tuner("cpu", db, ray="auto")
