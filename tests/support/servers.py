"""Real `metasched serve` processes, on loopback."""

import http.client
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from processes import COMMAND, descendants_of, wait_for

from metasched.service.client import Client

PATIENCE = 180


def until(condition):
    """Its first true value. Asking a server too often would slow its job down."""
    return wait_for(lambda: condition() or time.sleep(0.1), PATIENCE)


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Server:
    """It keeps its port over `kill` and `start`."""

    def __init__(self, db, *options, token=None):
        self._options, self.token, self.port = ["--db", db, *map(str, options)], token, 0
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def start(self):
        before, environment = len(self.log), os.environ | {"METASCHED_TOKEN": self.token or ""}
        command = [*COMMAND, "serve", "--port", str(self.port), *self._options]
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=environment)

        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"http://127\.0\.0\.1:(\d+)\n", self.log[before:])

        try:
            self.port = int(until(announced)[1])
        except BaseException:
            self.process.kill()
            raise
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = Client(self.url, self.token)

    def stop(self):
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def descendants(self):
        return descendants_of(self.process.pid)

    def ask(self, method, path, body=None, **headers):
        """A header that is None is left out."""
        given = {"Content-Type": "application/json", "Authorization": self.token and f"Bearer {self.token}"}
        given |= {name.replace("_", "-"): value for name, value in headers.items()}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            content = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, path, content, {name: value for name, value in given.items() if value})
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (.+)$", self.ask("GET", "/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0
