"""The other end of a `Worker`."""

import os
import pkgutil
import resource
import shutil
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from metasched.errors import MetaschedError, summary
from metasched.measure.imports import keep_torch_out


def serve(factory: str, descriptor: str, parent: str, scratch: str) -> None:
    keep_torch_out()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crashing candidate must not litter the user's folder
    threading.Thread(target=_die_with_parent, args=(int(parent), scratch), daemon=True).start()
    connection = Connection(int(descriptor))
    served: list[Any] = []

    def create(request: bytes) -> None:
        served.append(pkgutil.resolve_name(factory)(*cloudpickle.loads(request)))

    def answer(request: bytes) -> Any:
        method, arguments = cloudpickle.loads(request)
        return getattr(served[0], method)(*arguments)

    try:
        while True:
            reply = _outcome(partial(answer if served else create, connection.recv_bytes()))
            connection.send_bytes(cloudpickle.dumps(reply))
    except (EOFError, OSError):
        _leave(scratch)


def _outcome(job: Callable[[], Any]) -> Any:
    try:
        return job()
    except MetaschedError as error:
        return error
    except Exception as error:
        return MetaschedError(summary(error))


def _die_with_parent(parent: int, scratch: str) -> None:
    """Even while the main thread hangs in a kernel. PR_SET_PDEATHSIG would follow the parent's thread."""
    while os.getppid() == parent:
        time.sleep(0.2)
    _leave(scratch)


def _leave(scratch: str) -> None:
    """The parent is gone, and cannot remove the folder that it made for this process."""
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)
