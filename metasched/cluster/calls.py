"""Where a remote call runs, and what its failure means."""

from collections.abc import Iterable
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from metasched.errors import MachineError, MetaschedError, summary
from metasched.measure.runner_pool import DeviceLost


def on_nodes(ids: Iterable[str]) -> dict[str, str]:
    """A label selector."""
    return {"ray.io/node-id": f"in({','.join(sorted(ids))})"}


def result_of(reference: Any) -> Any:
    """Our own errors arrive as they were raised. `DeviceLost` means that a worker or a node died."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, MetaschedError):
            raise error.cause from None
        raise MachineError(
            f"a Ray worker failed with {summary(error.cause)}; install the same metasched on every node"
        ) from error
    except RayError as error:
        raise DeviceLost(summary(error, 200)) from error
