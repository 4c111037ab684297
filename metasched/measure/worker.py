"""An object in a long-lived process of its own.

The process is a fresh interpreter: forking breaks CUDA and TVM's threads, and `multiprocessing` would
import the user's script again.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from metasched.errors import MetaschedError, TuningError

# The parent's import path comes first, so that the worker runs the very same packages.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from metasched.measure.worker_main import serve; serve(*sys.argv[2:])"
)
_START_SECONDS = 300


class WorkerDied(MetaschedError):
    """The process ended during a call."""


class WorkerTimeout(MetaschedError):
    """A call took too long, and the process was killed."""


class Worker:
    """Starts when first needed, and again after it has died. One thread at a time may call it."""

    def __init__(self, factory: str, *arguments: Any, environment: Mapping[str, str] | None = None) -> None:
        self._factory, self._arguments, self._environment = factory, arguments, environment or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._ready = self._closed = False
        self._lock = threading.Lock()

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Returns at once; the process imports what it needs meanwhile."""
        if self.running:
            return
        self.stop()
        with self._lock:
            if self._closed:
                raise WorkerDied("the worker was shut down")
            ours, theirs = socket.socketpair()
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            # A killed process cannot clean up, so its temporary files go into a folder of ours.
            self._scratch = tempfile.TemporaryDirectory(prefix="metasched-", ignore_cleanup_errors=True)
            path = json.dumps([os.path.abspath(entry) for entry in sys.path])
            arguments = [path, self._factory, str(theirs.fileno()), str(os.getpid()), self._scratch.name]
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOT, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=[theirs.fileno()],
                    env={**os.environ, **self._environment, "TMPDIR": self._scratch.name},
                    start_new_session=True,  # Ctrl-C is for the parent, which then stops its workers
                )
            self._connection, self._ready = Connection(ours.detach()), False
            self._connection.send_bytes(cloudpickle.dumps(self._arguments))

    def wait_until_ready(self) -> None:
        self.start()
        if not self._ready:
            try:
                self._exchange(None, _START_SECONDS)
            except MetaschedError as error:
                self.stop()
                raise TuningError(f"a worker could not start ({error}); run `metasched doctor`") from error
            self._ready = True

    def call(self, method: str, *arguments: Any, timeout: float | None) -> Any:
        self.wait_until_ready()
        return self._exchange(cloudpickle.dumps((method, arguments)), timeout)

    def _exchange(self, request: bytes | None, timeout: float | None) -> Any:
        try:
            if request is not None:
                self._connection.send_bytes(request)
            if not self._connection.poll(timeout):
                raise WorkerTimeout(f"no result within {timeout:g} s")
            reply = cloudpickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError) as error:
            cause = self._cause_of_death()
            self.stop()
            raise WorkerDied(cause) from error
        except BaseException:
            self.stop()  # its late answer would be taken for the next call's
            raise
        if isinstance(reply, MetaschedError):
            raise reply
        return reply

    def _cause_of_death(self) -> str:
        code = self._process.wait() if self._process else 0
        ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - 2000))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f"the process {ending}" + (f": {lines[-1][:300]}" if lines else "")

    def stop(self) -> None:
        with self._lock:
            if self._process is not None:
                self._process.kill()
                self._process.wait()
                self._connection.close()
                self._log.close()
                self._scratch.cleanup()
                self._process = None

    def kill(self) -> None:
        """For good, and from any thread: a call in progress ends with `WorkerDied`."""
        with self._lock:
            self._closed = True
            if self._process is not None:
                self._process.kill()
