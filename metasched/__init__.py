"""Finds, checks and stores the fastest matmul kernel for a shape and a device."""

import importlib
from typing import TYPE_CHECKING, Any

from metasched import forks  # noqa: F401  it must see every fork from now on
from metasched.errors import (
    BuildError,
    BundleError,
    DatabaseError,
    DeviceError,
    InputError,
    LifecycleError,
    MachineError,
    MetaschedError,
    NotTunedError,
    TargetError,
    TuningError,
)
from metasched.records import Record, Status
from metasched.target import Target
from metasched.version import VERSION
from metasched.workload import Experts, GroupedMatmul, Matmul
from metasched.workload.derived import backward, buckets, truncated

if TYPE_CHECKING:
    from metasched.database import Database
    from metasched.dispatch import coverage, matmul, quiet, record, refresh
    from metasched.exporting import export
    from metasched.quantization import PackedWeight, pack, quantize
    from metasched.runtime.kernel import Kernel
    from metasched.shape_files import read_shapes
    from metasched.sources.bundling import bundle
    from metasched.sources.loading import load
    from metasched.strategies import Evolutionary, ReplayTrace
    from metasched.tuning.results import Progress, TuneResult
    from metasched.tuning.sampling import sample
    from metasched.tuning.tuner import Tuner, tune

__version__ = VERSION
__all__ = [
    "BuildError",
    "BundleError",
    "Database",
    "DatabaseError",
    "DeviceError",
    "Evolutionary",
    "Experts",
    "GroupedMatmul",
    "InputError",
    "Kernel",
    "LifecycleError",
    "MachineError",
    "Matmul",
    "MetaschedError",
    "NotTunedError",
    "PackedWeight",
    "Progress",
    "Record",
    "ReplayTrace",
    "Status",
    "Target",
    "TargetError",
    "TuneResult",
    "Tuner",
    "TuningError",
    "backward",
    "buckets",
    "bundle",
    "coverage",
    "export",
    "load",
    "matmul",
    "pack",
    "quantize",
    "quiet",
    "read_shapes",
    "record",
    "refresh",
    "sample",
    "truncated",
    "tune",
]

# Loaded on first use: TVM, NumPy and SQLAlchemy would slow down every command.
_LAZY = {
    "Database": "database",
    "Evolutionary": "strategies",
    "Kernel": "runtime.kernel",
    "PackedWeight": "quantization",
    "Progress": "tuning.results",
    "ReplayTrace": "strategies",
    "TuneResult": "tuning.results",
    "Tuner": "tuning.tuner",
    "bundle": "sources.bundling",
    "coverage": "dispatch",
    "export": "exporting",
    "load": "sources.loading",
    "matmul": "dispatch",
    "pack": "quantization",
    "quantize": "quantization",
    "quiet": "dispatch",
    "read_shapes": "shape_files",
    "record": "dispatch",
    "refresh": "dispatch",
    "sample": "tuning.sampling",
    "tune": "tuning.tuner",
}


def __getattr__(name: str) -> Any:
    if name in ("database", "meta_schedule", "spaces", "strategies", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
