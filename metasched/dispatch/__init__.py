"""`metasched.matmul`: reads the workload off its operands, and runs the fastest thing measured for it."""

from metasched.dispatch.recording import record
from metasched.dispatch.routing import matmul
from metasched.dispatch.selection import quiet

__all__ = ["matmul", "quiet", "record"]
