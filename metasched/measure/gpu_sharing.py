"""Notices other programs on a GPU, whose work would spoil our timings."""

import ctypes
import logging

from cuda.bindings import driver

from metasched.runtime.cuda_driver import call
from metasched.target import Target

_BUSY_PERCENT = 10
_MORE_THAN_ASKED_FOR = 7  # NVML_ERROR_INSUFFICIENT_SIZE, which comes with the count


def warn_if_shared(target: Target) -> None:
    """Before our runner starts, since in a container NVML's process numbers cannot tell it from others."""
    if (found := _processes_and_load(target.index)) is None:
        return
    _, own_context = call(driver.cuDevicePrimaryCtxGetState, call(driver.cuDeviceGet, target.index))
    if sign := sign_of_sharing(*found, own_context=bool(own_context)):
        logging.getLogger("metasched").warning(
            "cuda:%d %s, so times may be wrong; see nvidia-smi", target.index, sign
        )


def sign_of_sharing(processes: int, busy_percent: int, own_context: bool) -> str | None:
    if (others := processes - own_context) > 0:
        return f"is in use by {others} other process{'es' * (others > 1)}"
    # Some sandboxes list no processes. With a context of our own, the load may be our caller's last work.
    return f"is {busy_percent}% busy" if busy_percent >= _BUSY_PERCENT and not own_context else None


def _processes_and_load(index: int) -> tuple[int, int] | None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    try:
        # NVML ignores CUDA_VISIBLE_DEVICES, so its numbers are not CUDA's.
        bus = call(driver.cuDeviceGetPCIBusId, 32, call(driver.cuDeviceGet, index)).split(b"\0")[0]
        device, count, loads = ctypes.c_void_p(), ctypes.c_uint(0), (ctypes.c_uint * 2)()
        if nvml.nvmlDeviceGetHandleByPciBusId_v2(bus, ctypes.byref(device)):
            return None
        listed = nvml.nvmlDeviceGetComputeRunningProcesses_v3(device, ctypes.byref(count), None)
        nvml.nvmlDeviceGetUtilizationRates(device, loads)
        return count.value if listed == _MORE_THAN_ASKED_FOR else 0, loads[0]
    finally:
        nvml.nvmlShutdown()
