"""The routes and their guards. The server here has no device of its own, so its jobs only wait."""

import base64
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from made_up import H100, function_workload, store
from processes import run, run_json
from servers import Server

from metasched import Database, Experts, GroupedMatmul, InputError, Matmul
from metasched.database.job_queue import JobQueue
from metasched.database.job_records import Device
from metasched.service.client import Client, RequestError, ServiceError, UnavailableError

TOKEN = "a-token-for-the-tests"
SHAPE = {"m": 8, "n": 8, "k": 8}


@pytest.fixture(scope="module")
def location(tmp_path_factory):
    with Database(path := str(tmp_path_factory.mktemp("api") / "api.db")) as database:
        JobQueue(database).offer(Device("elsewhere", "slot", "gpu-box", "cuda:1", H100))
        for workload in (*(Matmul(size, 64, 64, dtype="bf16") for size in range(1, 5)), function_workload()):
            store(database, workload, [2e-6, "timeout", 1e-6], vendor=3e-6)
    return path


@pytest.fixture(scope="module")
def running(location):
    limits = ["--max-workloads", 3, "--max-trials", 100, "--max-queue", 4, "--max-body", 20_000]
    with Server(location, "--target", "none", "--allow-host", "tuner.test", *limits, token=TOKEN) as server:
        yield server
        assert "Traceback" not in server.log and TOKEN not in server.log


@pytest.fixture
def server(running):
    yield running
    for job in list(running.client.jobs("queued")):
        running.client.cancel(job["id"])


def post(server, **body):
    return server.ask("POST", "/v1/jobs", {"workloads": [SHAPE]} | body)


def test_records_are_those_of_the_command_line_in_pages(server, location):
    for route, command, count in (("best", "best", 5), ("trials", "list", 15)):
        expected = run_json("db", command, "--db", location)
        assert len(expected) == count
        assert list(getattr(server.client, route)(limit=2)) == expected
        whole = server.ask("GET", f"/v1/{route}?limit={count}")
        assert (whole.json, whole.headers["Link"]) == (expected, None)
    page = server.ask("GET", "/v1/trials?status=failed&dtype=bf16&limit=3")
    following = f"{server.url}/v1/trials?status=failed&dtype=bf16&limit=3&after={page.json[-1]['id']}"
    assert page.headers["Link"] == f'<{following}>; rel="next"'
    assert [each["workload"]["m"] for each in server.client.best(target="h100", m=3)] == [3]
    assert list(server.client.best(target="cpu")) == []


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/v1/best?limit=1001", 422, "limit"),
        ("/v1/best?dtype=f7", 422, "unknown dtype"),
        ("/v1/best?dtpye=f16", 422, "unknown parameter 'dtpye'"),
        ("/v1/best?after=999", 422, "first page"),
        (f"/v1/trials?m={10**30}", 422, "at most"),
        ("/v1/trials?status=fine", 422, "unknown status"),
        ("/v1/jobs?state=late", 422, "queued"),
        ("/v1/jobs/1?wait=nan", 422, "wait"),
        ("/v1/jobs/one", 422, "integer"),
        (f"/v1/jobs/{10**30}", 404, "no job"),
        ("/report/nonesuch", 404, "no such workload"),
    ],
)
def test_bad_queries(server, path, status, words):
    answer = server.ask("GET", path)
    assert (answer.status, words in answer.json["detail"]) == (status, True), answer.text


def test_equal_requests_share_a_job_however_they_are_spelt(server):
    first = post(server, workloads=[SHAPE, SHAPE], target="cuda", timeout=60)
    spelt = SHAPE | {"m": 8.0, "dtype": "fp32", "layout": "NN", "count": 2}
    second = post(server, workloads=[spelt], trials=64, strategy=" Auto", timeout="1m")
    assert (first.status, first.json["state"], first.json["shared"]) == (202, "queued", False)
    assert (second.json["id"], second.json["shared"]) == (first.json["id"], True)
    assert server.ask("GET", first.headers["Location"]).json["id"] == first.json["id"]
    other = post(server, time="1m").json
    assert other["request"]["trials"] == 100  # the limit holds without a count too
    assert [job["id"] for job in server.client.jobs("queued")] == [other["id"], first.json["id"]]
    named = [post(server, strategy=name).json["id"] for name in ("replay-trace", "Replay_Trace")]
    assert named[0] == named[1]


def test_grouped_products_and_experts_are_accepted(server):
    workloads = [
        GroupedMatmul(8, 16, 32, 3, "bf16", "f32", "tn", min_m=2, routing=[0, 5, 1]),
        Experts(range(1, 5), 64, 32, 4, 2, "bf16", "gpt-oss", interleaved=True, bias=True, weights="mxfp4"),
    ]
    job = server.client.submit(workloads)
    unnamed = [
        {name: value for name, value in each.describe().items() if name != "kind"} for each in workloads
    ]
    assert server.ask("POST", "/v1/jobs", {"workloads": unnamed}).json["id"] == job["id"]
    assert job["id"] != server.client.submit(workloads[:1])["id"]
    refused = server.ask(
        "POST", "/v1/jobs", {"workloads": [{"tokens": 1, "hidden": 8, "inner": 8, "experts": 4}]}
    )
    assert refused.status == 422 and refused.json["detail"].startswith("workloads.0.top_k:")


def test_every_field_of_a_matmul_is_accepted(server):
    workload = Matmul(
        8, 16, 32, 2, "f16", "f32", "nt", "scale(2,1)+bias", accumulate=True, lda=40, stride_b=0
    )
    for job in (server.client.submit(workload), post(server, workloads=[workload.describe()]).json):
        assert Matmul.from_description(job["request"]["workloads"][0]["workload"]) == workload
    description = server.ask("GET", "/openapi.json").json
    assert description["components"]["schemas"]["Matmul"]["properties"].keys() > {
        f.name for f in fields(Matmul)
    }
    assert description["paths"]["/v1/jobs"]["post"]["security"] == [{"HTTPBearer": []}]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"workloads": []}, "at least 1"),
        ({"workloads": "shapes.csv"}, "list"),
        ({"workloads": ["@T.prim_func\ndef main(): ..."]}, "workloads.0"),
        ({"workloads": [SHAPE | {"kind": "tir"}]}, "'matmul'"),
        ({"workloads": [SHAPE | {"script": "x"}]}, "script: unknown field"),
        ({"workloads": [{"m": 8, "n": 8}]}, "workloads.0.k"),
        ({"workloads": [SHAPE, SHAPE | {"m": 0}]}, "workloads.1: m must be at least 1"),
        ({"workloads": [SHAPE | {"m": True}]}, "integer"),
        ({"workloads": [SHAPE | {"m": 8.5}]}, "integer"),
        ({"workloads": [SHAPE | {"dtype": "\ud800"}]}, "dtype"),
        ({"workloads": [SHAPE | {"epilogue": ["tanh"]}]}, "unknown epilogue step"),
        ({"workloads": [SHAPE] * 4}, "3 workloads"),
        ({"trials": 101}, "100 trials"),
        ({"trials": 0}, "at least 1"),
        ({"time": float("nan")}, "duration"),
        ({"timeout": "soon"}, "duration"),
        ({"strategy": "luck"}, "unknown strategy"),
        ({"db": "other.db"}, "db: unknown field"),
        ({"target": "cpu"}, "they have cuda: NVIDIA H100"),
        ({"target": "cuda:0"}, "no server"),
        ({"target": "sm_9"}, "no server"),
        ({"target": "h10"}, "no server"),
        ({"target": " "}, "no server"),
    ],
)
def test_bad_jobs_are_refused_at_once(server, body, words):
    answer = post(server, **body)
    assert (answer.status, words in answer.json["detail"]) == (422, True), answer.text
    assert list(server.client.jobs("queued")) == []


def test_bad_bodies(server):
    def status(body, **headers):
        return server.ask("POST", "/v1/jobs", body, **headers).status

    good = json.dumps({"workloads": [SHAPE]}).encode()
    assert [status(body) for body in (b"{", b"", b"[]", b"\xff\xfe{", b"[" * 9000)] == [422] * 3 + [400] * 2
    assert status(good, Content_Type="text/plain") == 415
    assert status(good.ljust(20_000)) == status(iter([good[:9], good[9:]])) == 202
    assert status(good.ljust(20_001)) == status(iter([good, *[b" " * 9000] * 30])) == 413
    assert status(None, Content_Length=str(10**12)) == 413  # without waiting for it


def test_a_full_queue_refuses_new_work_only(server):
    jobs = [post(server, target=target).json["id"] for target in ("cuda", "cuda:1", "sm_90", "H100")]
    refused = post(server, seed=1)
    assert (refused.status, refused.headers["Retry-After"]) == (429, "5")
    assert post(server).json["id"] == jobs[0]
    assert server.metric('metasched_jobs{state="queued"}') == 4
    assert server.metric('metasched_http_request_seconds_count{route="/v1/jobs",status="429"}') == 1
    assert server.client.cancel(jobs[0])["state"] == "cancelled"
    assert post(server, seed=1).status == 202


def test_followers_sleep_until_the_job_changes(server):
    job = post(server).json
    assert server.ask("GET", f"/v1/jobs/{job['id']}?wait=0.3").json["version"] == job["version"]
    answered = 'metasched_http_request_seconds_count{route="/v1/jobs/{job_id}",status="200"}'
    before = server.metric(answered)
    # More of them than the server has threads.
    followers = [server.client.follow(job["id"]) for _ in range(50)]
    assert {next(follower)["state"] for follower in followers} == {"queued"}
    with ThreadPoolExecutor(len(followers)) as threads:
        rests = [threads.submit(list, follower) for follower in followers]
        server.ask("GET", f"/v1/jobs/{job['id']}?wait=0.5")
        assert not any(rest.done() for rest in rests)
        server.client.cancel(job["id"])
        assert {tuple(each["state"] for each in rest.result()) for rest in rests} == {("cancelled",)}
    assert server.metric(answered) - before <= 3 * len(followers)


def test_everything_but_health_needs_the_token(server, monkeypatch):
    paths = {path.replace("{job_id}", "1") for path in server.ask("GET", "/openapi.json").json["paths"]}
    for path in (paths | {"/", "/report/x", "/docs", "/openapi.json"}) - {"/health"}:
        for wrong in (None, f"Bearer {TOKEN}x", TOKEN, "Basic !", "Bearer é"):
            assert {server.ask(method, path, Authorization=wrong).status for method in ("GET", "POST")} == {
                401
            }
    assert server.ask("GET", "/health", Authorization=None).json == {"status": "ok"}
    password = base64.b64encode(f"anyone:{TOKEN}".encode()).decode()
    assert server.ask("GET", "/", Authorization=f"Basic {password}").status == 200
    monkeypatch.delenv("METASCHED_TOKEN", raising=False)
    with pytest.raises(RequestError, match="METASCHED_TOKEN"):
        Client(server.url).devices()
    monkeypatch.setenv("METASCHED_TOKEN", f"{TOKEN}\n")
    assert [device["host"] for device in Client(server.url).devices()] == ["gpu-box"]


def test_other_hosts_and_origins_are_refused(server):
    def status(**headers):
        return server.ask("POST", "/v1/jobs", {"workloads": [SHAPE]}, **headers).status

    for host in (
        "other.test",
        "localhost.other.test",
        "127.0.0.1.other.test",
        "other.test@localhost",
        "[",
        ":1",
    ):
        assert status(Host=host) == 403
    for origin in ("http://other.test", "null", "http://127.0.0.1:1", f"{server.url}.other.test"):
        assert status(Origin=origin) == 403
    assert status(Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document") == 403
    assert server.ask("GET", "/", Sec_Fetch_Site="same-site", Sec_Fetch_Dest="iframe").status == 403
    assert list(server.client.jobs("queued")) == []
    assert server.ask("GET", "/", Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document").status == 200
    assert status(Origin=server.url) == status(Host="localhost:9") == status(Host="[::1]:9") == 202
    assert status(Host="Tuner.test", Origin="https://tuner.test") == 202


def serve_without_sockets(*options, token="", prelude=""):
    """The process ends with 77 just before it would bind an address or look one up."""
    script = (
        f"import os, sys; {prelude}\n"
        "events = 'socket.bind', 'socket.getaddrinfo', 'socket.gethostbyname'\n"
        "sys.addaudithook(lambda event, _: event in events and os._exit(77))\n"
        "from metasched.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "serve", "--target", "none", *options]
    environment = os.environ | {"METASCHED_TOKEN": token}
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)


def test_off_loopback_it_needs_a_token_to_start():
    for host in ("0.0.0.0", "::", "", "0", "localhost.test"):
        done = serve_without_sockets("--host", host)
        assert (done.returncode, "needs a token" in done.stderr) == (2, True)
    weak = serve_without_sockets("--host", "0.0.0.0", token="hunter2")
    assert (weak.returncode, "16 characters" in weak.stderr, "hunter2" in weak.stderr) == (2, True, False)
    assert serve_without_sockets("--host", "0.0.0.0", token=TOKEN).returncode == 77


def test_other_reasons_not_to_start(server):
    taken = run("serve", "--port", server.port, "--target", "none")
    assert (taken.returncode, "already in use; choose another" in taken.stderr) == (2, True)
    astray = run("serve", "--port", 0, "--ray", "the head")
    assert (astray.returncode, "HOST:PORT" in astray.stderr) == (2, True)
    bare = serve_without_sockets(prelude="sys.modules['fastapi'] = None")
    assert (bare.returncode, "service extra" in bare.stderr) == (1, True)


def test_the_client_needs_the_standard_library_alone(server):
    script = (
        "import sys; sys.path.append(sys.argv[1]); from metasched.service.client import Client\n"
        "print(len(list(Client(*sys.argv[2:]).best())))"
    )
    root = os.path.dirname(os.path.dirname(sys.modules["metasched"].__file__))
    command = [sys.executable, "-I", "-S", "-c", script, root, f"127.0.0.1:{server.port}/", TOKEN]
    assert subprocess.run(command, capture_output=True, text=True, timeout=120).stdout == "5\n"


def test_the_client_explains_wrong_addresses():
    for url in ("", "ftp://localhost", "http://localhost:port", "http://user:secret@localhost", "http://a b"):
        with pytest.raises(InputError) as raised:
            Client(url)
        assert "secret" not in str(raised.value)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(UnavailableError, match="is the server running"):
            Client(f"127.0.0.1:{silent.getsockname()[1]}").wait(1, patience=0)


def test_the_client_follows_no_redirect_and_trusts_no_other_program():
    asked = []

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path.endswith("1") else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(b"<html>")

    with HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.serve_forever, args=[0.01], daemon=True).start()
        for job_id in (1, 2):
            with pytest.raises(ServiceError, match="check the URL"):
                Client(f"127.0.0.1:{other.server_port}", TOKEN).job(job_id)
        other.shutdown()
    assert asked == ["/v1/jobs/1", "/v1/jobs/2"]
