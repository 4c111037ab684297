"""Kernels from a real server. It has no device of its own, so its jobs only wait."""

import json
import logging
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from made_up import H100, function_workload, store
from servers import Server
from untimed import counted_launches, tuned_without_a_race, won_by_the_library

import metasched
import metasched.torch
from metasched import Database, InputError, Matmul, NotTunedError
from metasched.database.job_queue import JobQueue
from metasched.database.job_records import Device
from metasched.dispatch.selection import Choice
from metasched.runtime.bundle import describe_tuned
from metasched.service.client import RequestError, UnavailableError
from metasched.sources import server as server_module
from metasched.sources.database import tuned_of
from metasched.sources.opening import open_source
from metasched.torch.searching import bucket_of, tune_missing

TOKEN = "a-token-for-the-tests"
LINEAR, LOST = Matmul(16, 24, 40, layout="nt", min_m=1), Matmul(8, 16, 40)
X, W = (np.random.default_rng(0).integers(-2, 3, shape).astype("f") for shape in [(5, 40), (24, 40)])


@pytest.fixture(scope="module")
def location(cpu, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("served") / "tuning.db")
    tuned_without_a_race(LINEAR, cpu, path)
    won_by_the_library(LOST, cpu, path)
    with Database(path) as database:
        store(database, function_workload(), [1e-6], target=cpu)
        for m in range(1, 6):
            store(database, Matmul(m, 24, 40), [1e-6], vendor=2e-6, target=H100)
        store(database, Matmul(9, 24, 40), [1e-6], target=replace(H100, cores=114))
        JobQueue(database).offer(Device("elsewhere", "cpu", "box", "cpu", replace(cpu, cores=99)))
    return path


@pytest.fixture(scope="module")
def running(location):
    with Server(location, "--target", "none", token=TOKEN) as server:
        yield server


@pytest.fixture
def server(running, monkeypatch):
    monkeypatch.setenv("METASCHED_TOKEN", TOKEN)
    metasched.refresh()
    yield running
    for job in list(running.client.jobs("queued")):
        running.client.cancel(job["id"])


def queued(server):
    jobs = [server.client.job(each["id"]) for each in server.client.jobs("queued")]
    return [Matmul.from_description(job["request"]["workloads"][0]["workload"]) for job in jobs]


def test_it_finds_what_its_database_does(server, location, cpu, monkeypatch):
    monkeypatch.setattr(server_module, "_PAGE", 2)
    for device, filters, count in ((cpu, {}, 2), (H100, {"n": 24}, 5), (H100, {"m": 3}, 1)):
        sent, stored = (
            open_source(db).find(device, kind="matmul", **filters) for db in (server.url, location)
        )
        assert sent == [replace(each, best=replace(each.best, trace="")) for each in stored]
        assert len(sent) == count


def test_load_matmul_and_bundle(server, cpu, tmp_path, monkeypatch):
    assert (metasched.load(LINEAR, cpu, server.url)(X, W) == X @ W.T).all()
    assert metasched.load(LOST, cpu, server.url).record is None  # the library won
    with pytest.raises(NotTunedError, match=rf"Client\('{server.url}'\).tune"):
        metasched.load(Matmul(3, 3, 3), cpu, server.url)

    monkeypatch.setenv("METASCHED_DB", server.url)
    with counted_launches(None) as launches:
        assert (metasched.matmul(X, W.T) == X @ W.T).all() and len(launches) == 1
    assert [each.workload for each in metasched.bundle(tmp_path / "kernels.zip", target="cpu")] == [
        LINEAR,
        LOST,
    ]
    assert (metasched.load(LINEAR, cpu, tmp_path / "kernels.zip")(X, W) == X @ W.T).all()
    with pytest.raises(InputError, match="tune --server"):
        metasched.tune(LOST, cpu)
    monkeypatch.delenv("METASCHED_TOKEN")
    with pytest.raises(RequestError, match="METASCHED_TOKEN"):  # the cache does not hide it
        metasched.load(LINEAR, cpu)


def test_misses_become_jobs_only_on_request(server, caplog):
    a, b = np.ones((3, 7), "f"), np.ones((7, 11), "f")
    metasched.matmul(a, b, db=server.url)
    assert queued(server) == [] and f"--server {server.url}" in caplog.text
    for _ in range(2):
        assert (metasched.matmul(a, b, db=server.url, autotune=True) == 7).all()
    assert queued(server) == [Matmul(3, 11, 7)]


def test_pytorch(server):
    model = torch.nn.Sequential(torch.nn.Linear(40, 24, bias=False), torch.nn.Linear(24, 13, bias=False))
    x = torch.from_numpy(X)
    with torch.no_grad():
        expected = model(x)
        metasched.torch.optimize(model, db=server.url, measure=False)
        assert [type(layer) is torch.nn.Linear for layer in model] == [False, True]
        torch.testing.assert_close(model(x), expected)
        metasched.torch.optimize(
            metasched.torch.restore(model), x, tokens=range(1, 17), db=server.url, measure=False
        )
        assert queued(server) == []
        for _ in range(2):  # as the compiled graphs do with autotune
            tune_missing(
                {Matmul(5, 13, 24, layout="nt"): 1}, x.device, server.url, lambda _: Choice(), bucket_of
            )
    assert [each.covers(Matmul(5, 13, 24, layout="nt")) for each in queued(server)] == [True]


def test_no_code_crosses_the_wire(server, location, cpu, caplog):
    assert {each["workload"]["kind"] for each in server.ask("GET", "/v1/kernels").json} == {"matmul"}
    with pytest.raises(NotTunedError, match="no server sends"):
        metasched.load(function_workload(), cpu, server.url)

    with Database(location) as database:
        entries = [describe_tuned(tuned_of(database, best)) for best in database.best_records(None, cpu)]
    entries.append(entries[0] | {"workload": entries[0]["workload"] | {"later_field": 1}})

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(entries).encode())

    with HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        found = open_source(f"http://127.0.0.1:{other.server_port}").find(cpu)
    assert [each.best.workload for each in found] == [LINEAR, LOST] and len(entries) == 4
    assert "upgrade metasched" in caplog.text


def test_a_silent_server_is_waited_for_once(cpu, monkeypatch, caplog):
    monkeypatch.setattr(server_module, "_ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for workload in (LINEAR, LOST):
            with pytest.raises(NotTunedError, match=r"cache has no kernel.*does not answer"):
                metasched.load(workload, cpu, f"http://127.0.0.1:{silent.getsockname()[1]}")
    assert caplog.text.count("timed out") == 1


def test_the_cache_stands_in_while_it_is_down(server, location, cpu, tmp_path, caplog):
    source, late = open_source(server.url), Matmul(1, 56, 56)
    with Database(location) as database:
        (record,) = store(database, late, [1e-6], target=cpu)
        assert len(source.find(cpu)) == 3
        database.disqualify(record.id, metasched.records.Measurement(metasched.Status.WRONG_RESULT))
    assert source.find(cpu, late) == []
    (source._folder(cpu) / "cut.json").write_text('{"entries": [')
    server.stop()
    try:
        with caplog.at_level(logging.WARNING):
            assert (metasched.load(LINEAR, cpu, server.url)(X, W) == X @ W.T).all()
            assert {each.best.workload for each in source.find(cpu)} == {LINEAR, LOST}
        assert caplog.text.count("only the kernels in the cache") == 1
        with pytest.raises(UnavailableError):
            metasched.bundle(tmp_path / "kernels.zip", db=server.url)
    finally:
        server.start()
    with Database(location) as database:
        store(database, replace(late, m=2), [1e-6], target=cpu)
    metasched.refresh()
    assert len(source.find(cpu, n=56)) == 1
