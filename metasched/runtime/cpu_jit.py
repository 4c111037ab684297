"""Runs a CPU kernel that was built without a C compiler: TVM finishes its LLVM IR, and lends its threads."""

import ctypes
import functools
import os
import queue
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import tvm

from metasched.runtime.artifact import Artifact

_THREADS_SHARE_ALL_CORES = -3  # TVM's kSpecifyThreadShareAllCore

_Request = tuple[Callable[[], object], int, "Future[object]"]


@functools.cache
def _requests(process: int) -> "queue.SimpleQueue[_Request]":
    """TVM starts a pool for each calling thread, which a fork does not copy. So one thread does all calls."""
    requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
    threading.Thread(target=_serve, args=(requests,), name="metasched-kernels", daemon=True).start()
    return requests


def _serve(requests: "queue.SimpleQueue[_Request]") -> None:
    cpus, configured = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))], 0
    while True:
        call, threads, outcome = requests.get()
        try:
            if threads != configured:  # by default TVM takes half the CPUs, and pins its threads
                tvm.get_global_func("runtime.config_threadpool")(_THREADS_SHARE_ALL_CORES, threads, cpus)
                configured = threads
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)


def jit_call(artifact: Artifact, pointers: int, threads: int) -> Callable[..., int]:
    """A `NativeCall` that takes the alignment first."""
    with tempfile.NamedTemporaryFile(prefix="metasched-", suffix=".ll") as file:
        file.write(artifact.binary)
        file.flush()
        function = tvm.runtime.load_module(file.name)[artifact.name]

    def call(alignment: int, *given: Any) -> int:
        addresses = [each if isinstance(each, int) else each.ctypes.data for each in given[:pointers]]
        if any(address % alignment for address in addresses):
            return 1
        outcome: Future[object] = Future()
        bound = functools.partial(function, *map(ctypes.c_void_p, addresses), *given[pointers:])
        _requests(os.getpid()).put((bound, threads, outcome))
        outcome.result()
        return 0

    return call
