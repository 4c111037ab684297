"""Jobs that really tune, under servers and databases that are stopped, frozen and killed."""

import json
import os
import re
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from made_up import H100, store
from processes import command_of, kill_all, run, run_json, survivors
from ray_cluster import ENVIRONMENT, Cluster
from servers import Server, until

from metasched import Database, Matmul, TuningError
from metasched.cli.remote import tune_on_server
from metasched.database.job_queue import JobQueue
from metasched.database.job_records import Device
from metasched.service.client import UnavailableError

pytest_plugins = ["postgres"]

WORKLOAD = Matmul(24, 32, 16)
# One candidate at a time, so that a job is still far from its end when its first trial shows.
SLOWLY = {"target": "cpu", "trials_per_iter": 1}
SHORT_LEASE = ("--target", "cpu", "--lease", "4s")


@pytest.fixture
def serve():
    with ExitStack() as servers:
        yield lambda *arguments: servers.enter_context(Server(*arguments))


def more_trials(server, known=()):
    return until(lambda: (found := list(server.client.trials()))[len(known) :] and found)


def busy_and_idle(servers):
    busy = until(lambda: next((server for server in servers if server.descendants()), None))
    return busy, next(server for server in servers if server is not busy)


def assert_whole(server, job, earlier):
    """The job is done, and has kept the `earlier` trials as they were."""
    trials = list(server.client.trials())
    assert (job["state"], job["error"]) == ("done", None)
    assert len(earlier) < len(trials) == job["request"]["trials"] == job["results"][0]["trials"]
    assert trials[: len(earlier)] == earlier
    assert len({json.dumps([each["space"], each["decisions"]], sort_keys=True) for each in trials}) == len(
        trials
    )
    assert {each["status"] for each in trials} == {"ok"}
    assert [job["results"][0]["best"]] == list(server.client.best())
    assert [device["job"] for device in server.client.devices()] == [None]


def test_tuning_on_a_server_prints_what_local_tuning_does(serve, db, capsys):
    server = serve(db, "--target", "cpu")
    tune_on_server(server.url, {WORKLOAD: 1}, "auto", {"trials": 2, "time": None}, json=True)
    printed = capsys.readouterr()
    (remote,) = json.loads(printed.out)
    assert re.findall(r"trial (\d)/2 \(id (\d)", printed.err) == [("1", "1"), ("2", "2")]
    assert server.metric('metasched_trials_total{status="ok"}') == remote["new_trials"] == 2

    local = ["tune", "24x32x16", "--target", "cpu", "--trials", 2, "--db", db]
    assert [remote | {"new_trials": 0, "elapsed": 0}] == [each | {"elapsed": 0} for each in run_json(*local)]
    tune_on_server(server.url, {WORKLOAD: 1}, "cpu", {"trials": 2}, json=False)
    assert capsys.readouterr().out.split(" new, ")[0] == run(*local).stdout.split(" new, ")[0]

    huge = Matmul(400_000, 400_000, 400_000)
    for workloads in ([huge], [huge, WORKLOAD]):
        with pytest.raises(TuningError, match="use a smaller shape"):
            server.client.tune(workloads, trials=2)
    too_large, other = server.client.job(4)["results"]
    assert "use a smaller shape" in too_large["error"] and other["best"] == remote["best"]
    assert [job["state"] for job in server.client.jobs()] == ["failed", "failed", "done", "done"]
    assert server.client.job(1)["request"]["strategy"] == "replay-trace"  # as `auto` means on a CPU


def test_a_table_with_a_failure_and_a_resumed_job_s_time(serve, db, cpu, capsys):
    broken = Matmul(8, 8, 8)
    with Database(db) as database:
        store(database, WORKLOAD, [1e-6], vendor=2e-6, target=cpu)
        store(database, broken, ["crash"], target=cpu)
        queue = JobQueue(database)
        request = {"workloads": [{"workload": WORKLOAD.describe(), "count": 1}], "time": 3600, "trials": 9}
        resumed = queue.submit("cpu", request, 1)[0].id
        queue.renew(queue.claim(resumed, cpu, [], 600), -1, elapsed=3600)
    server = serve(db, "--target", "cpu")
    assert [(each["stopped_by"], each["trials"]) for each in server.client.wait(resumed)["results"]] == [
        ("time", 1)
    ]

    with pytest.raises(TuningError) as raised:
        tune_on_server(server.url, {WORKLOAD: 1, broken: 1}, "cpu", {"trials": 1}, json=False)
    local = run("tune", "24x32x16", "8x8x8", "--target", "cpu", "--trials", 1, "--db", db)
    assert capsys.readouterr().out.split("tuned in")[0] == local.stdout.split("tuned in")[0]
    assert "failed" in local.stdout and local.stderr.endswith(f"error: {raised.value}\n")


def test_two_servers_share_a_device_and_cancel_each_other_s_jobs(serve, db):
    with Database(db) as database:
        JobQueue(database).offer(Device("elsewhere", "slot", "gpu-box", "cuda:0", H100))
    servers = [serve(db, "--target", "cpu") for _ in range(2)]
    foreign = servers[0].client.submit(WORKLOAD, "h100")["id"]
    first, second = (
        server.client.submit(WORKLOAD, trials=5000, seed=seed, **SLOWLY)["id"]
        for seed, server in enumerate(servers)
    )
    running = next(
        job for job in servers[1].client.follow(first) if job["progress"] and job["progress"]["trials"]
    )
    assert running["progress"]["workload"] == WORKLOAD.describe()
    busy, idle = busy_and_idle(servers)
    processes, kept = busy.descendants(), list(idle.client.trials())
    assert processes and not idle.descendants()
    assert [idle.client.job(job)["attempts"] for job in (foreign, first, second)] == [0, 1, 0]

    idle.client.cancel(first)
    assert idle.client.wait(first)["state"] == "cancelled"
    assert not survivors(processes)
    assert list(idle.client.trials())[: len(kept)] == kept != []

    # A server that is told to stop hands its job back at once, and not when the lease is over.
    busy, idle = busy_and_idle(servers)
    assert busy.stop() == 128 + signal.SIGTERM
    until(idle.descendants)
    assert [idle.client.job(job)["attempts"] for job in (foreign, second)] == [0, 2]
    assert "taken back" not in idle.log and "Traceback" not in idle.log + busy.log


def test_a_job_outlives_kill_9_of_its_server_and_of_postgres(serve, postgres, postgres_url):
    server = serve(postgres_url, *SHORT_LEASE)
    job = server.client.submit(WORKLOAD, trials=36, **SLOWLY)["id"]
    with ThreadPoolExecutor(1) as thread:
        follower = thread.submit(server.client.wait, job, patience=60)
        earliest, processes = more_trials(server), server.descendants()
        server.kill()
        assert processes and not survivors(processes)
        server.start()
        until(lambda: server.client.job(job)["attempts"] > 1)
        earlier = more_trials(server, list(server.client.trials()))

        postgres.kill()
        with pytest.raises(UnavailableError) as outage:
            server.client.job(job)
        assert (server.ask("GET", "/health").status, server.metric("metasched_database_up")) == (503, 0)
        until(lambda: not server.descendants())  # a lease that cannot be renewed is not used
        postgres.start()
        ended = follower.result()
    assert ended["attempts"] >= 3 and earlier[: len(earliest)] == earliest
    assert_whole(server, ended, earlier)
    assert postgres.password not in server.log + str(outage.value) + server.ask("GET", "/").text
    assert "Traceback" not in server.log


def test_a_frozen_server_s_job_stops_and_another_server_finishes_it(serve, db):
    servers = [serve(db, *SHORT_LEASE) for _ in range(2)]
    job = servers[0].client.submit(WORKLOAD, trials=24, **SLOWLY)["id"]
    earlier = more_trials(servers[0])
    frozen, other = busy_and_idle(servers)
    with closing(sqlite3.connect(db, timeout=60)) as connection:
        connection.execute("BEGIN EXCLUSIVE")  # so that it is not frozen with a lock in its hand
        frozen.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, frozen.process.pid, os.WSTOPPED)
    processes = frozen.descendants()
    # The next attempt's process dies too, as if it had run out of memory.
    kill_all(until(other.descendants))
    assert processes and not survivors(processes)
    frozen.process.send_signal(signal.SIGCONT)
    until(lambda: frozen.metric('metasched_attempts_total{ending="lost"}'))
    ended = other.client.wait(job)
    assert ended["attempts"] >= 3
    assert_whole(other, ended, earlier)


def test_a_job_outlives_kill_9_of_ray_s_workers(db, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with Cluster() as cluster:
        (node,) = cluster.add_nodes({"threads": 1})
        with Server(db, "--ray", cluster.address) as server:
            assert [device["host"] for device in server.client.devices()] == [f"ray {cluster.address}"]
            job = server.client.submit(WORKLOAD, trials=24, **SLOWLY)["id"]
            earlier = more_trials(server)
            workers = {pid for pid in node.pids if re.match(r"ray::(?!\w+Agent)", command_of(pid))}
            assert any("RunnerActor" in command_of(pid) for pid in workers)
            kill_all(workers)  # but not the agents, without which the node would die too
            assert len(list(server.client.trials())) < 24
            ended = server.client.wait(job)
            assert_whole(server, ended, earlier)
            assert ended["device"]["cores"] == 1  # the node's, whatever the server has
            processes = server.descendants()
        assert processes and not survivors(processes)


@pytest.mark.gpu
def test_a_job_on_a_gpu(serve, db, gpu):
    (result,) = serve(db, "--target", "cuda").client.tune(Matmul(256, 256, 256, dtype="f16"), trials=4)
    assert (result["target"], result["trials"], result["baseline"]["name"]) == (str(gpu), 4, "cuBLAS")
