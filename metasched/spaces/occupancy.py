"""How many blocks of a kernel one multiprocessor holds."""

from metasched.target import Target

REGISTER_FILE, MOST_REGISTERS = 65536, 255  # of a multiprocessor, and of a thread
RESERVED_SHARED = 1024  # bytes that the driver keeps for each block
_RESIDENT_THREADS = 1536  # the least of any GPU from sm_80 on


def resident_blocks(target: Target, threads: int, registers: int, shared_bytes: int) -> int:
    """At least 1. `registers` are those of a thread."""
    by_registers = REGISTER_FILE // (registers * threads)
    by_memory = (target.shared_bytes + RESERVED_SHARED) // (shared_bytes + RESERVED_SHARED)
    return max(1, min(by_registers, by_memory, _RESIDENT_THREADS // threads))
