"""Prepares a benchmark's rows in parallel processes, and then times them one at a time.

A row is a generator. It compiles and tunes, yields when it is ready, and then yields its line of the table.
While they prepare, our searches and races take turns on the GPU. Inductor's autotuning does not: it keeps
the least of many short times, which other work seldom reaches, and it would hold the GPU for minutes.
"""

import fcntl
import functools
import multiprocessing
import os
import tempfile
import time
import traceback
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from multiprocessing.connection import wait
from unittest import mock

FOLDER = "BENCHMARK_LOCKS"


class OutOfTime(BaseException):
    """Inductor would catch an `Exception`, and carry on with a worse kernel."""


@contextmanager
def shared_locks():
    """For the processes that start meanwhile. Benchmarks that are given one folder take turns too."""
    if FOLDER in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory() as os.environ[FOLDER]:
        try:
            yield
        finally:
            del os.environ[FOLDER]


@contextmanager
def lock(name):
    """Among the rows. The system releases it if its process is killed."""
    with open(os.path.join(os.environ[FOLDER], name), "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def autotuning_until(deadline):
    """The body is given up if it still times kernels then."""
    from torch._inductor.runtime.benchmarking import benchmarker

    def in_time(*arguments, benchmark=benchmarker.benchmark_gpu, **keywords):
        if time.monotonic() > deadline:
            raise OutOfTime
        return benchmark(*arguments, **keywords)

    with mock.patch.object(benchmarker, "benchmark_gpu", in_time), suppress(OutOfTime):
        yield


def alone_on_the_gpu(owner, name, times=lambda *_: True):
    function = getattr(owner, name)

    @functools.wraps(function)
    def in_turn(*arguments, **keywords):
        with lock("gpu") if times(*arguments) else nullcontext():
            return function(*arguments, **keywords)

    setattr(owner, name, in_turn)


def uses_the_gpu(worker, method, *arguments):
    return method in ("screen", "enter", "race")


def _serve(row, connection):
    from metasched.torch.inductor import attention_ways, choosing
    from metasched.workers.worker import Worker

    alone_on_the_gpu(attention_ways, "compare")
    alone_on_the_gpu(choosing, "saving")
    alone_on_the_gpu(Worker, "follow_up", uses_the_gpu)
    try:
        steps = row()
        if (line := next(steps)) is None:
            connection.send(None)
            connection.recv()
            line = next(steps)
    except Exception as error:
        traceback.print_exc()
        line = f"failed: {error!r}"
    connection.send(line)


def _answer(connection):
    try:
        return connection.recv()
    except EOFError:
        return "failed: its process died"


def run(rows, assistants, deadline):
    """Yields each row's name and line. One that is not ready by the deadline is given up.

    `assistants` are started as rows are, but serve the rows and have no line.
    """
    context, waiting, ready = multiprocessing.get_context("spawn"), {}, {}
    with shared_locks(), ExitStack() as started:
        for name, row in (*rows.items(), *((None, each) for each in assistants)):
            mine, theirs = context.Pipe()
            (process := context.Process(target=_serve, args=(row, theirs))).start()
            theirs.close()
            started.callback(process.kill)
            started.callback(mine.close)
            if name:
                waiting[mine] = name, process
        while waiting and (answered := wait(waiting, max(0, deadline - time.monotonic()))):
            for connection in answered:
                name, _ = waiting.pop(connection)
                if (line := _answer(connection)) is None:
                    ready[name] = connection
                else:
                    yield name, line
        for name, process in waiting.values():
            process.kill()
            yield name, "failed: it was not ready in time"
        for name in (each for each in rows if each in ready):
            ready[name].send(None)
            yield name, _answer(ready[name])
