"""What our kernels are raced against: cuBLAS on a GPU, and NumPy or PyTorch on the CPU."""

import sys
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

    def pytorch_call(self, workload: Workload) -> VendorCall | None:
        """On the CPU, the baseline of work that comes from tensors; None if PyTorch has no such operator."""

    def may_serve(self, workload: Workload, target: Target) -> bool:
        """Whether a call that wins may run in place of our kernel, or is there only for comparison."""

    def searched_calls(self, workload: Workload, target: Target) -> list[VendorCall]:
        """The library's other algorithms, of which the fastest joins the race."""

    def padded(self, workload: Workload, target: Target) -> Workload | None:
        """An easier workload for the library, which is timed for scale; None if this one is easy."""

    def load(self, call: VendorCall, workload: Workload, target: Target) -> Executable:
        """On a GPU, the device's context must be current."""


def baselines_of(workload: Workload) -> Baselines:
    found: Baselines = kind_part(workload.kind, "baselines")
    return found


def library_version(target: Target, like: str = "") -> str | None:
    """The vendor library's name and version; None if it is not installed.

    The CPU has two libraries, and a `like` that starts with PyTorch asks for that one.
    """
    if like.startswith("PyTorch"):
        return _pytorch_version()
    if target.kind == "cpu":
        import numpy as np

        return f"NumPy {np.__version__}"
    from metasched.baselines.cublas_api import cublas_version

    try:
        return f"cuBLAS {cublas_version()}"
    except DeviceError:
        return None


def _pytorch_version() -> str | None:
    if (torch := sys.modules.get("torch")) is not None:
        return f"PyTorch {torch.__version__}".partition("+")[0]
    from importlib import metadata

    try:
        return f"PyTorch {metadata.version('torch')}".partition("+")[0]
    except metadata.PackageNotFoundError:
        return None
