"""Clients that stall or crowd, against a server on loopback that has 128 descriptors."""

import select
import socket
from contextlib import ExitStack, suppress

import processes
import pytest
import servers
from made_up import H100
from servers import Server, until

from metasched import Database, Matmul
from metasched.database.job_queue import JobQueue
from metasched.database.job_records import Device
from metasched.service.client import UnavailableError

MOST = 32  # connections, for so few descriptors
HEADERS = b" HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Database(path := str(tmp_path_factory.mktemp("strain") / "tuning.db")) as database:
        JobQueue(database).offer(Device("elsewhere", "slot", "gpu-box", "cuda:0", H100))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            servers, "COMMAND", ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *processes.COMMAND]
        )
        with Server(path, "--target", "none", "--request-timeout", "1.5s") as running:
            yield running
            assert "Traceback" not in running.log and len(running.log.splitlines()) < 10


@pytest.fixture
def connect(server):
    with ExitStack() as stack:

        def sending(content=b""):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=30))
            client.sendall(content)
            return client

        yield sending


def rest_of(client):
    """What arrives until the server ends the connection."""
    received = b""
    with suppress(ConnectionError):
        while more := client.recv(1 << 16):
            received += more
    return received


def test_idle_connections_give_way(server, connect):
    idle = [connect() for _ in range(200)]
    assert server.ask("GET", "/health").status == 200
    assert len(select.select(idle, [], [], 0)[0]) >= len(idle) - MOST  # closed by now
    assert f"taking {MOST} connections" in server.log


def test_a_request_has_a_deadline_and_a_follower_has_none(server, connect):
    job = server.client.submit(Matmul(8, 8, 8))["id"]
    follower = connect(b"GET /v1/jobs/%d?wait=60%sConnection: close\r\n\r\n" % (job, HEADERS))
    stalled = [
        connect(),
        connect(b"GET /hea"),
        connect(b"POST /v1/jobs%sContent-Length: 99\r\n\r\n{" % HEADERS),
    ]
    second = connect(b"GET /health%s\r\nGET /hea" % HEADERS)
    dripping = connect(b"GET /health%sX-Slow: " % HEADERS)
    with pytest.raises(ConnectionError):
        for _ in range(300):
            dripping.sendall(b"x")
            select.select([dripping], [], [], 0.1)
    assert [rest_of(each) for each in stalled] == [b""] * 3
    assert rest_of(second).count(b"HTTP/1.1 200") == 1
    server.client.cancel(job)
    assert b'"cancelled"' in rest_of(follower)


def test_past_the_limit_it_says_so_and_recovers(server, connect):
    job = server.client.submit(Matmul(8, 8, 16))["id"]
    followers = [connect(b"GET /v1/jobs/%d?wait=60%s\r\n" % (job, HEADERS)) for _ in range(MOST)]
    assert rest_of(connect()).startswith(b"HTTP/1.1 503")
    with pytest.raises(UnavailableError):
        server.client.devices()
    followers[0].close()

    def cancelled():
        with suppress(UnavailableError):
            return server.client.cancel(job)

    until(cancelled)
    assert {each.recv(12) for each in followers[1:]} == {b"HTTP/1.1 200"}
