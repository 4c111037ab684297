"""Import hygiene for processes that are ours alone: workers and the command line."""

import atexit
import gc
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _AllButTorch(PathFinder):
    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return None if fullname == "torch" else super().find_spec(fullname, path, target)


def keep_torch_out() -> None:
    """TVM imports PyTorch wherever it is installed, which takes seconds, and tuning never needs it.

    It must look absent: SciPy, which XGBoost may import, fails on a None in `sys.modules`.
    """
    sys.meta_path[:] = [_AllButTorch if finder is PathFinder else finder for finder in sys.meta_path]


def collect_rarely() -> None:
    """Importing TVM makes many objects and no garbage, which the default would search over and over."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # nor need they be searched on the way out
