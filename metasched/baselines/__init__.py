"""What our kernels are raced against: cuBLAS on a GPU, and NumPy on the CPU."""

from typing import Protocol

from metasched.errors import DeviceError
from metasched.records import VendorCall
from metasched.runtime.executable import Executable
from metasched.target import Target
from metasched.workload import Workload, kind_part


class Baselines(Protocol):
    """The `baselines` module of a kind."""

    LABEL: str  # what reports call them
    SPACE: str | None  # where no library has the kind: the space whose one kernel is the baseline

    def default_calls(self, workload: Workload, target: Target) -> list[VendorCall]:
        """What a user gets without tuning. The fastest that works is the baseline."""

    def searched_calls(self, workload: Workload, target: Target) -> list[VendorCall]:
        """The library's other algorithms, of which the fastest joins the race."""

    def padded(self, workload: Workload, target: Target) -> Workload | None:
        """An easier workload for the library, which is timed for scale; None if this one is easy."""

    def load(self, call: VendorCall, workload: Workload, target: Target) -> Executable:
        """On a GPU, the device's context must be current."""


def baselines_of(workload: Workload) -> Baselines:
    found: Baselines = kind_part(workload.kind, "baselines")
    return found


def library_version(target: Target) -> str | None:
    """The vendor library's name and version; None if it is not installed."""
    if target.kind == "cpu":
        import numpy as np

        return f"NumPy {np.__version__}"
    from metasched.baselines.cublas_api import cublas_version

    try:
        return f"cuBLAS {cublas_version()}"
    except DeviceError:
        return None
