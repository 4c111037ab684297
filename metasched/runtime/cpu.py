"""Runs a compiled kernel on the CPU."""

import ctypes
import functools
import importlib.util
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import tvm_ffi
from tvm_ffi.libinfo import load_lib_ctypes

from metasched.runtime.artifact import ROWS, Artifact
from metasched.target import Target

_THREADS_SHARE_ALL_CORES = -3  # TVM's kSpecifyThreadShareAllCore


def _load_runtime() -> None:
    """TVM's runtime library alone. `import tvm` loads the compiler too, which takes over a second."""
    package = importlib.util.find_spec("tvm")
    folders = [Path(each, "lib") for each in (package and package.submodule_search_locations) or ()]
    load_lib_ctypes("tvm", "tvm_runtime", "RTLD_GLOBAL", extra_lib_paths=folders)


_load_runtime()


class _Pool(threading.local):
    threads = 0


_pool = _Pool()


def _use_threads(count: int) -> None:
    """TVM keeps a pool for each calling thread, by default on half the CPUs and with its own pinning."""
    cpus = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))]
    tvm_ffi.get_global_func("runtime.config_threadpool")(_THREADS_SHARE_ALL_CORES, count, cpus)
    _pool.threads = count


class CpuExecutable:
    workspace_bytes = 0

    def __init__(self, artifact: Artifact, operands: Iterable[str], target: Target) -> None:
        self.name = artifact.name
        self._operands = tuple(operands)
        self._threads = target.cores
        if artifact.format == "ll":
            importlib.import_module("tvm")  # its LLVM finishes the kernel
        with tempfile.NamedTemporaryFile(prefix="metasched-", suffix=f".{artifact.format}") as file:
            file.write(artifact.binary)
            file.flush()
            self._module = tvm_ffi.load_module(file.name, keep_module_alive=False)
        self._function = self._module[artifact.name]

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], None]:
        arguments = [addresses[n] if n == ROWS else ctypes.c_void_p(addresses[n]) for n in self._operands]
        return functools.partial(self.call, *arguments)

    def call(self, *arguments: ctypes.c_void_p | int) -> None:
        if _pool.threads != self._threads:
            _use_threads(self._threads)
        self._function(*arguments)

    def close(self) -> None:
        del self._function, self._module
