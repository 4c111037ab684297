"""The few calls to the CUDA driver that everything else is built on."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from cuda.bindings import driver

from metasched.errors import DeviceError, TargetError
from metasched.target import Target

_OLDEST_DRIVER = 13000
_OLDEST_SM = 75  # that CUDA 13 compiles for


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result, or its results, without the status."""
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def gpu_count() -> int:
    try:
        call(driver.cuInit, 0)
    except DeviceError as error:
        raise TargetError(
            f"no CUDA GPU is usable ({error}); check nvidia-smi, or use --target cpu"
        ) from error
    except RuntimeError as error:
        raise TargetError("no CUDA GPU found: there is no NVIDIA driver here; use --target cpu") from error
    if (version := call(driver.cuDriverGetVersion)) < _OLDEST_DRIVER:
        raise TargetError(f"the NVIDIA driver supports CUDA {version // 1000} only; install 580 or later")
    return int(call(driver.cuDeviceGetCount))


def gpu_attribute(index: int, name: str) -> int:
    key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(driver.cuDeviceGetAttribute, key, call(driver.cuDeviceGet, index)))


def describe_gpu(index: int) -> Target:
    if index >= (count := gpu_count()):
        raise TargetError(f"there is no GPU cuda:{index}; this machine has {count}, numbered from 0")
    device, attribute = call(driver.cuDeviceGet, index), functools.partial(gpu_attribute, index)
    model = call(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode().strip()
    sm = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    if sm < _OLDEST_SM:
        raise TargetError(f"{model} is sm_{sm}, and CUDA 13 needs sm_{_OLDEST_SM} or later; use --target cpu")
    return Target(
        "cuda",
        model,
        "sm_90a" if sm == 90 else f"sm_{sm}",
        attribute("MULTIPROCESSOR_COUNT"),
        cache_bytes=attribute("L2_CACHE_SIZE"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        index=index,
    )


def gpu_memory_bytes(index: int) -> int:
    return int(call(driver.cuDeviceTotalMem, call(driver.cuDeviceGet, index)))


@functools.cache
def primary_context(index: int) -> Any:
    """The context that PyTorch and cuBLAS use too."""
    gpu_count()
    return call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, index))


@contextmanager
def on_gpu(index: int) -> Iterator[None]:
    """Leaves the caller's current device as it was."""
    call(driver.cuCtxPushCurrent, primary_context(index))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


class DeviceMemory:
    """Allocations that are freed together."""

    def __init__(self) -> None:
        self._addresses: list[int] = []

    def allocate(self, byte_count: int) -> int:
        self._addresses.append(int(call(driver.cuMemAlloc, max(byte_count, 1))))
        return self._addresses[-1]

    def close(self) -> None:
        while self._addresses:
            driver.cuMemFree(self._addresses.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def copy_to_device(destination: int, source: int, byte_count: int) -> None:
    call(driver.cuMemcpyHtoD, destination, source, byte_count)


def copy_to_host(destination: int, source: int, byte_count: int) -> None:
    call(driver.cuMemcpyDtoH, destination, source, byte_count)


class CudaModule:
    """A cubin in the current context."""

    def __init__(self, cubin: bytes) -> None:
        self._cubin = cubin  # with lazy loading the driver may read it later
        self._module = call(driver.cuModuleLoadData, cubin)

    def function(self, name: str) -> Any:
        return call(driver.cuModuleGetFunction, self._module, name.encode())

    def launch(self, name: str, blocks: int, threads: int, stream: int, *values: Any) -> None:
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        grid, block = (blocks, 1, 1), (threads, 1, 1)
        call(
            driver.cuLaunchKernel,
            self.function(name),
            *grid,
            *block,
            0,
            stream,
            ctypes.addressof(pointers),
            0,
        )

    def close(self) -> None:
        driver.cuModuleUnload(self._module)
