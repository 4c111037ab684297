"""The other end of a `Worker`."""

import os
import pkgutil
import resource
import select
import signal
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from metasched.errors import MachineError, MetaschedError, summary
from metasched.workers import scratch
from metasched.workers.imports import collect_rarely, keep_disco_out, keep_torch_out


def serve(factory: str, descriptor: str, parent: str, folder: str) -> None:
    scratch.occupy(folder)
    keep_torch_out()
    keep_disco_out()
    collect_rarely()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crashing candidate must not litter the user's folder
    threading.Thread(
        target=_die_with_parent, args=(int(parent), int(descriptor), folder), daemon=True
    ).start()
    connection = Connection(int(descriptor))
    served: list[Any] = []

    def create(request: bytes) -> None:
        served.append(pkgutil.resolve_name(factory)(*cloudpickle.loads(request)))

    def answer(request: bytes) -> Any:
        try:
            method, arguments = cloudpickle.loads(request)
        except ImportError as error:  # no kernel's fault
            raise MachineError(
                f"{error}; workers must be able to import the module of your own space"
            ) from error
        return getattr(served[0], method)(*arguments)

    try:
        while True:
            reply = _outcome(partial(answer if served else create, connection.recv_bytes()))
            connection.send_bytes(cloudpickle.dumps(reply))
    except (EOFError, OSError):
        _leave(folder)


def _outcome(job: Callable[[], Any]) -> Any:
    try:
        return job()
    except MetaschedError as error:
        return error
    except (MemoryError, OSError) as error:
        return MachineError(summary(error))
    except Exception as error:
        return MetaschedError(summary(error))


def _die_with_parent(parent: int, descriptor: int, folder: str) -> None:
    """Even while the main thread hangs in a kernel. PR_SET_PDEATHSIG would follow the parent's thread."""
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLRDHUP)
    # A fork of the parent can keep the connection open.
    while os.getppid() == parent and not hang_up.poll(200):
        pass
    _leave(folder)


def _leave(folder: str) -> None:
    """The parent is gone, so nobody else will remove the folder or stop a linker."""
    scratch.remove(folder)
    os.killpg(os.getpid(), signal.SIGKILL)
