"""Loading a kernel while a CUDA graph is being captured."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from metasched.errors import DeviceError

_CU_STREAM_CAPTURE_MODE_RELAXED = 2


@contextmanager
def loading_during_capture() -> Iterator[None]:
    """Lets this thread allocate and load modules, which would otherwise invalidate the capture."""
    # Called directly, because a program whose products are all untuned need not have cuda-bindings.
    exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_CU_STREAM_CAPTURE_MODE_RELAXED)
    if status := exchange(ctypes.byref(mode)):
        raise DeviceError(f"cuThreadExchangeStreamCaptureMode failed with status {status}")
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))  # it holds the earlier mode now
