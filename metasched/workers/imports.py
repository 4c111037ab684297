"""Import hygiene for processes that are ours alone: workers and the command line."""

import atexit
import gc
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_hidden: set[str] = set()


class _AllButHidden(PathFinder):
    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return None if fullname in _hidden else super().find_spec(fullname, path, target)


def _hide(package: str) -> None:
    """It must look absent: SciPy, which XGBoost imports, fails on a None in `sys.modules`."""
    _hidden.add(package)
    sys.meta_path[:] = [_AllButHidden if finder is PathFinder else finder for finder in sys.meta_path]


def keep_torch_out() -> None:
    """TVM imports PyTorch wherever it is installed, which takes seconds, and tuning never needs it."""
    _hide("torch")


def let_torch_in() -> None:
    """For a runner that races PyTorch."""
    _hidden.discard("torch")


def keep_scikit_learn_out() -> None:
    """So does XGBoost with scikit-learn. Not for workers, where a user's own space may want it."""
    _hide("sklearn")


def keep_disco_out() -> None:
    """TVM's wheel lacks this run-time, and finds that out by an error whose backtrace takes 0.3 s."""
    _hide("tvm.runtime.disco")


def collect_rarely() -> None:
    """Importing TVM makes many objects and no garbage, which the default would search over and over."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # nor need they be searched on the way out
