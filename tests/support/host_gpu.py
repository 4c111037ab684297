"""A stand-in for the CUDA driver and cuBLAS, so that a GPU harness runs on the CPU.

The support kernels stride over their work and have no barriers, so g++ builds them for a single thread.
"""

import ctypes
import re
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
from cuda.bindings import driver

from metasched.baselines import cublas_api, cuda_c
from metasched.baselines.cublas_enums import DataType
from metasched.compiler.nvrtc import include_folders
from metasched.digests import digest
from metasched.measure import gpu_checking, gpu_timer
from metasched.target import Target
from metasched.workload import DTYPES

TARGET = Target("cuda", "host", "sm_90a", 1, cache_bytes=1 << 14, shared_bytes=227 << 10)
_PRELUDE = """#include <cuda_fp8.h>
#include <math.h>
#include <string.h>
#include <utility>
constexpr struct { int x; } threadIdx{0}, blockIdx{0}, blockDim{1}, gridDim{1};
constexpr int warpSize = 1;
template <class T, class U> void atomicAdd(T* to, U x) { *to += x; }
template <class T, class U> T atomicCAS(T* to, T old, U x) { return *to == old ? *to = x, old : *to; }
#define __shfl_down_sync(mask, x, distance) x
#define __shfl_xor_sync(mask, x, distance) x
#define __popc(x) 0
template <class... A, size_t... I>
void spread(void (*kernel)(A...), void** values, std::index_sequence<I...>) {
  kernel(*(A*)values[I]...);
}
template <class... A> void launch(void (*kernel)(A...), void** values) {
  spread(kernel, values, std::index_sequence_for<A...>{});
}
"""


def _library(source, folder):
    source = _PRELUDE + source
    for name in re.findall(r"__global__ void (\w+)", source):
        source += f'extern "C" void launch_{name}(void** values) {{ launch({name}, values); }}\n'
    if not (path := folder / f"{digest(source)}.so").exists():
        command = ["g++", "-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", path]
        includes = [f"-I{each}" for each in include_folders()]
        subprocess.run([*command, *includes, "-x", "c++", "-"], input=source.encode(), check=True)
    return bytes(path)


def _memory(address, count, dtype):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


def _cublas(function, *arguments):
    """Column-major, as cuBLAS is."""
    if "Gemm" not in function:
        return
    _, turn_a, turn_b, m, n, k, _, *rest = arguments
    count = rest[10] if function == "cublasGemmBatchedEx" else 0

    def matrix(index, pointer, code, pitch, rows, columns, turned):
        address = int(_memory(pointer.value, count, np.uint64)[index]) if count else pointer.value
        rows, columns = (columns, rows) if turned else (rows, columns)
        assert pitch >= rows and (address % 16 == 0 or not count)
        flat = _memory(address, (columns - 1) * pitch + rows, DTYPES[DataType(code).name].numpy)
        found = np.lib.stride_tricks.as_strided(flat, (rows, columns), (flat.itemsize, pitch * flat.itemsize))
        return found.T if turned else found

    for index in range(count or 1):
        a, b = matrix(index, *rest[:3], m, k, turn_a), matrix(index, *rest[3:6], k, n, turn_b)
        matrix(index, *rest[7:10], m, n, False)[...] = a.astype(np.float32) @ b.astype(np.float32)


@contextmanager
def host_gpu(folder):
    """Work runs when it is queued, and every stretch of it takes a millisecond."""
    allocations = {}

    def allocate(size):
        array = np.full(size + 256, 0xA5, np.uint8)
        allocations[address := array.ctypes.data + -array.ctypes.data % 256] = array, size
        return address

    def inside(address, size):
        assert any(0 <= address - start <= length - size for start, (_, length) in allocations.items())
        return address

    def launch(function, blocks, *arguments):
        assert blocks > 0
        function(ctypes.c_void_p(arguments[-2]))

    calls = {
        "cuMemAlloc": allocate,
        "cuMemFree": allocations.pop,
        "cuMemsetD8Async": lambda to, byte, size, _: ctypes.memset(inside(to, size), byte, size),
        "cuMemsetD16Async": lambda to, word, count, _: _memory(inside(to, 2 * count), count, "u2").fill(word),
        "cuMemcpyHtoDAsync": lambda to, source, size, _: ctypes.memmove(inside(to, size), source, size),
        "cuMemcpyDtoDAsync": lambda to, source, size, _: ctypes.memmove(inside(to, size), source, size),
        "cuMemcpyDtoH": lambda to, source, size: ctypes.memmove(to, inside(source, size), size),
        "cuModuleLoadData": lambda path: ctypes.CDLL(path.decode()) if path else None,
        "cuModuleGetFunction": lambda module, name: module[f"launch_{name.decode()}"] if module else id,
        "cuLaunchKernel": launch,
    }
    idle = [
        "CtxSetCurrent",
        "ModuleUnload",
        "GraphInstantiate",
        "GraphDestroy",
        "GraphLaunch",
        "GraphExecDestroy",
    ]
    idle += [f"Stream{each}" for each in ("Create", "Destroy", "Synchronize", "BeginCapture", "EndCapture")]
    idle += [f"Event{each}" for each in ("Create", "Destroy", "Record", "Synchronize", "ElapsedTime")]
    with pytest.MonkeyPatch.context() as patch:
        for name, function in ({f"cu{each}": lambda *_: 1 for each in idle} | calls).items():
            patch.setattr(driver, name, lambda *arguments, function=function: (0, function(*arguments)))
        patch.setattr(gpu_checking, "primary_context", lambda index: None)
        patch.setattr(gpu_timer, "_spacer_cubin", lambda arch: b"")
        patch.setattr(cuda_c, "compile_cubin", lambda source, arch: (_library(source, folder), ""))
        patch.setattr(cuda_c, "DiskCache", type("NoCache", (dict,), {"put": dict.__setitem__}))
        patch.setattr(cublas_api, "_call", _cublas)
        yield TARGET
