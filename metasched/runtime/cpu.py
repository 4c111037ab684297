"""Runs a compiled kernel on the CPU. The other half of this is cpu_host.c, which each kernel carries."""

import ctypes
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from ctypes import c_int32, c_int64, c_void_p
from typing import Any

from metasched.forks import was_forked
from metasched.runtime.artifact import TORCH_THREADS, Artifact
from metasched.target import Target

# Takes an array or an address for each operand, then the run-time extents. Returns 0 once it has run,
# and 1, having done nothing, if an operand is not aligned.
NativeCall = Callable[..., int]

_OPENMP_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "omp_get_max_threads")


class _Settings(ctypes.Structure):
    _fields_ = (
        ("kernel", c_void_p),
        ("pointers", c_int32),
        ("threads", c_int32),
        ("alignment", c_int64),
        ("openmp", c_void_p * len(_OPENMP_FUNCTIONS)),
    )


# The first kernel's library to be loaded. All others use its thread pool, so it is never unloaded.
_hosts: list[ctypes.PyDLL] = []


def _address(function: Any) -> int | None:
    return ctypes.cast(function, c_void_p).value


@functools.cache
def _openmp_of_torch() -> tuple[int | None, ...]:
    """A look-up in PyTorch's library also searches the libraries that it was linked with."""
    with suppress(OSError, AttributeError):
        path = os.path.join(sys.modules["torch"].__path__[0], "lib", "libtorch_cpu.so")
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
        return tuple(_address(library[name]) for name in _OPENMP_FUNCTIONS)
    return ()


def _open_library(binary: bytes) -> ctypes.PyDLL:
    with tempfile.NamedTemporaryFile(prefix="metasched-", suffix=".so") as file:
        file.write(binary)
        file.flush()
        library = ctypes.PyDLL(file.name)
    if not _hosts:
        library.metasched_open_pool(was_forked())
        library.metasched_function.restype = ctypes.py_object
        _hosts.append(library)
    c_void_p.in_dll(library, "__TVMBackendParallelLaunch").value = _address(_hosts[0].metasched_parallel)
    return library


class CpuExecutable:
    workspace_bytes = 0

    def __init__(
        self, artifact: Artifact, operands: Collection[str], target: Target, extents: Collection[str] = ()
    ) -> None:
        self.name, self._threads = artifact.name, target.cores
        self._parameters, self._pointers = (*operands, *extents), len(operands)
        self._library = _open_library(artifact.binary) if artifact.format == "so" else None
        if self._library is None:
            from metasched.runtime.cpu_jit import jit_call

            self._jit_call = jit_call(artifact, self._pointers, self._threads)
        self._calls = functools.cache(functools.partial(self.native_call, 1))

    def native_call(self, alignment: int = 1, for_torch: bool = False) -> NativeCall:
        """`for_torch` runs it on PyTorch's threads, which would otherwise spin against ours."""
        if self._library is None:
            return functools.partial(self._jit_call, alignment)
        kernel = _address(self._library[f"__tvm_ffi_{self.name}"])
        openmp = _openmp_of_torch() if for_torch else ()
        settings = bytes(_Settings(kernel, self._pointers, self._threads, alignment, openmp))
        call: NativeCall = _hosts[0].metasched_function(ctypes.py_object(settings))
        return call

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], None]:
        call = self._calls(stream == TORCH_THREADS)
        arguments = [int(addresses[name]) for name in self._parameters]

        def run() -> None:
            if call(*arguments):
                raise MemoryError(f"the kernel {self.name} could not allocate its temporaries")

        return run

    def close(self) -> None:
        if self._library is not None and self._library not in _hosts:
            ctypes.CDLL(None).dlclose(c_void_p(self._library._handle))
        self._library = None
