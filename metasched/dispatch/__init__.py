"""`metasched.matmul`: reads the workload off its operands, and runs the fastest thing measured for it."""

from metasched.dispatch.counting import Coverage, coverage
from metasched.dispatch.recording import record
from metasched.dispatch.routing import matmul
from metasched.dispatch.selection import quiet, refresh

__all__ = ["Coverage", "coverage", "matmul", "quiet", "record", "refresh"]
