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
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import cloudpickle

from metasched.blame import OUT_OF_TIME
from metasched.errors import MachineError, MetaschedError, TuningError
from metasched.workers import scratch

# The parent's import path comes first, so that the worker runs the very same packages.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from metasched.workers.worker_main import serve; serve(*sys.argv[2:])"
)
_START_SECONDS = 300
_SHUT_DOWN = "the worker was shut down"
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
T = TypeVar("T")


class WorkerDied(MetaschedError):
    """The process ended during a call."""


class WorkerKilled(WorkerDied):
    """By a signal from outside, so what it was doing is probably not to blame."""


class WorkerTimeout(MetaschedError):
    """A call took too long, and the process was killed."""


def again_if_killed(attempt: Callable[[], T]) -> T:
    """One kill may be chance. A second is raised: the host is likely short of memory."""
    try:
        return attempt()
    except WorkerKilled:
        return attempt()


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
                raise TuningError(_SHUT_DOWN)
            try:
                self._log = tempfile.TemporaryFile()  # noqa: SIM115
            except OSError as error:
                raise MachineError(f"cannot create a temporary file ({error}); set TMPDIR") from error
            try:
                self._spawn()
            except OSError as error:
                self._log.close()
                raise MachineError(f"cannot start a worker process: {error}") from error

    def _spawn(self) -> None:
        ours, theirs = socket.socketpair()
        # A killed process cannot clean up, so its temporary files go into a folder that we know.
        self._scratch = scratch.new_name()
        path = json.dumps([os.path.abspath(entry) for entry in sys.path])
        arguments = [path, self._factory, str(theirs.fileno()), str(os.getpid()), self._scratch]
        self._connection, self._ready = Connection(ours.detach()), False
        self._connection.send_bytes(cloudpickle.dumps(self._arguments))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **self._environment, "TMPDIR": self._scratch},
                start_new_session=True,  # Ctrl-C is for the parent, which then stops its workers
            )

    def wait_until_ready(self) -> None:
        self.start()
        if not self._ready:
            try:
                self._exchange(None, _START_SECONDS)
            except WorkerKilled:
                raise
            except MetaschedError as error:
                self.stop()
                scratch.check_space(error)
                raise MachineError(f"a worker could not start ({error}); run `metasched doctor`") from error
            self._ready = True

    def call(self, method: str, *arguments: Any, timeout: float | None) -> Any:
        self.wait_until_ready()
        return self.follow_up(method, *arguments, timeout=timeout)

    def follow_up(self, method: str, *arguments: Any, timeout: float | None) -> Any:
        """For a call that needs what earlier ones set up: it fails where `call` would start a new process."""
        try:
            return self._exchange(cloudpickle.dumps((method, arguments)), timeout)
        except MetaschedError as error:
            # Compilers and loaders fail in many ways then, and cannot even log why.
            scratch.check_space(error)
            raise

    def _exchange(self, request: bytes | None, timeout: float | None) -> Any:
        try:
            if request is not None:
                self._connection.send_bytes(request)
            if not self._connection.poll(timeout):
                raise WorkerTimeout(f"{OUT_OF_TIME} {timeout:g} s")
            reply = cloudpickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError) as error:
            death = self._death()
            self.stop()
            raise death from error
        except BaseException:
            self.stop()  # its late answer would be taken for the next call's
            raise
        if isinstance(reply, MetaschedError):
            raise reply
        return reply

    def _death(self) -> MetaschedError:
        if self._closed:
            return TuningError(_SHUT_DOWN)
        code = self._process.wait() if self._process else 0
        ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - 2000))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        kind = WorkerKilled if -code in _FROM_OUTSIDE else WorkerDied
        return kind(f"the process {ending}" + (f": {lines[-1][:300]}" if lines else ""))

    def stop(self) -> None:
        with self._lock:
            if self._process is not None:
                _kill_group(self._process)
                self._process.wait()
                self._connection.close()
                self._log.close()
                scratch.remove(self._scratch)
                self._process = None

    def kill(self) -> None:
        """For good, and from any thread: a call in progress ends with `TuningError`."""
        with self._lock:
            self._closed = True
            if self._process is not None:
                _kill_group(self._process)


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    """A builder's linker goes with it. Once the process is reaped, its number may be another's."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
