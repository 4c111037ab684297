"""Import hygiene for processes that are ours alone: workers and the command line."""

import sys


def keep_torch_out() -> None:
    """TVM imports PyTorch wherever it is installed, which takes seconds, and tuning never needs it."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
