"""Tuned kernels as a shared library with a C interface, which needs neither metasched nor TVM."""

from metasched.exporting.folder import export

__all__ = ["export"]
