"""Whose fault a failure is: the kernel's, the machine's, or that of a run's limits.

It goes by the message, which is all that is left of a dead process or of a stored trial.
"""

import re
from dataclasses import replace

from metasched.records import Measurement, Status

_MACHINE_SIGNS = (
    # The toolchain.
    r"linking failed|NVRTC cannot be loaded|NVRTC could not start|open source file|NVRTC_ERROR_BUILTIN",
    r"failed to open \S*nvrtc-builtins|\b(Import|ModuleNotFound)Error\b",
    # The loader, as in a temporary folder that is mounted noexec.
    r"failed to map segment|cannot open shared object|invalid ELF header|file too short",
    # The host's memory, disk and limits, and signals that only come from outside.
    r"MemoryError|bad_alloc|(?i:out of memory|cannot allocate memory|allocation (still )?failed)",
    r"\[Errno \d+\]|No space left|quota exceeded|Too many open files|Resource temporarily unavailable",
    r"can't start new thread|killed by SIG(KILL|TERM|HUP|INT|XCPU|XFSZ)",
    # A GPU that is full, lost or unfit. cuBLAS's status 1 is NOT_INITIALIZED, and 3 is ALLOC_FAILED.
    r"_ERROR_OUT_OF_MEMORY|cuBLAS status [13]\b",
    r"CUDA_ERROR_(NO_DEVICE|DEVICE_|DEINITIALIZED|NOT_INITIALIZED|ECC_|NVLINK_|SYSTEM_|MPS_|UNKNOWN)",
    r"CUDA_ERROR_(OPERATING_SYSTEM|CONTEXT_IS_DESTROYED|UNSUPPORTED_PTX_VERSION)",
)
_MACHINE = re.compile("|".join(_MACHINE_SIGNS))
# What a processor reports when the code that it runs does something forbidden.
_KERNEL = re.compile(
    r"SIG(SEGV|BUS|ILL|FPE|TRAP|ABRT)|CUDA_ERROR_(ILLEGAL_(ADDRESS|INSTRUCTION)|MISALIGNED_ADDRESS"
    r"|INVALID_(ADDRESS_SPACE|PC)|HARDWARE_STACK_ERROR|ASSERT|LAUNCH_FAILED)"
)
_REPEATED = "; it did so again in a new process"
OUT_OF_TIME = "no result within"


def blames_machine(message: str) -> bool:
    return _MACHINE.search(message) is not None


def is_machine_fault(outcome: Measurement) -> bool:
    """Such an outcome is never stored now, but release 0.1 stored it as the kernel's."""
    return outcome.status not in (Status.OK, Status.WRONG_RESULT) and blames_machine(outcome.error or "")


def is_run_time_fault(outcome: Measurement) -> bool:
    return outcome.status in (Status.CRASH, Status.RUN_ERROR)


def is_kernel_fault(outcome: Measurement) -> bool:
    """A fault at run time such as an illegal address. Seen once, it may still be another kernel's doing."""
    forbidden = is_run_time_fault(outcome) and _KERNEL.search(outcome.error or "") is not None
    return forbidden and not is_machine_fault(outcome)


def is_build_fault(outcome: Measurement) -> bool:
    """The space or the compiler refused the kernel, with a sound toolchain and time to spare."""
    refused = outcome.status is Status.BUILD_ERROR and OUT_OF_TIME not in (outcome.error or "")
    return refused and not is_machine_fault(outcome)


def after_retry(first: Measurement, second: Measurement) -> Measurement:
    """The outcome of a kernel that failed at run time, and was then run alone in a new process."""
    repeated = is_kernel_fault(first) and is_kernel_fault(second)
    return replace(second, error=f"{second.error}{_REPEATED}") if repeated else second


def disqualifies(outcome: Measurement) -> bool:
    """Only a wrong result, or a fault that the kernel repeated, takes back the verdict that it works."""
    return outcome.status is Status.WRONG_RESULT or (outcome.error or "").endswith(_REPEATED)
