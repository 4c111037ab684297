"""A node's CPU or one of its GPUs, for the runner pool.

A device is used under a lease: a placement group that holds the GPU, or all the node's CPUs. So Ray itself
keeps other drivers off the device, and builds off a CPU that is being timed. A lease ends with its driver.
"""

import logging
import threading
from time import monotonic
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from metasched.cluster.calls import on_nodes, result_of
from metasched.cluster.nodes import Node
from metasched.cluster.on_node import RunnerActor
from metasched.measure.runner_pool import DeviceLost, RunnerCall, T
from metasched.target import Target

_POLL_SECONDS = 0.1
_SILENT_WAIT_SECONDS = 60
log = logging.getLogger("metasched")

_Actor = ray.remote(num_cpus=0)(RunnerActor)


class RayDevice:
    """A CPU's actor outlives its leases, which builds wait for. A GPU's ends with one, to free its memory."""

    def __init__(self, node: Node, target: Target, timeout: float | None, on_gpu: bool) -> None:
        self._node, self._target, self._timeout, self._on_gpu = node, target, timeout, on_gpu
        self.idle_seconds = 30.0 if on_gpu else 0.2
        self._lease: Any = None
        self._actor: Any = None
        self._aborted = threading.Event()

    def __str__(self) -> str:
        return f"{'a GPU' if self._on_gpu else 'the CPU'} of {self._node.name}"

    def acquire(self) -> None:
        here = on_nodes([self._node.id])
        bundle = {"GPU": 1} if self._on_gpu else {"CPU": self._node.cpus}
        self._lease = ray.util.placement_group([bundle], bundle_label_selector=[here])
        if not self._finishes(granted := self._lease.ready(), _SILENT_WAIT_SECONDS):
            log.warning("waiting for %s, which other work is using", self)
        self._result(granted)
        if self._actor is None:
            in_lease = {"num_gpus": 1, "scheduling_strategy": PlacementGroupSchedulingStrategy(self._lease)}
            self._actor = _Actor.options(**(in_lease if self._on_gpu else {"label_selector": here})).remote()
            try:
                self._result(self._actor.start.remote(self._target, self._timeout))
            except Exception:
                self._kill_actor()
                raise

    def run(self, call: RunnerCall[T]) -> T:
        result: T = self._result(self._actor.run.remote(call))
        return result

    def release(self) -> None:
        if self._on_gpu:
            self.close()
        if self._lease is not None:
            ray.util.remove_placement_group(self._lease)
            self._lease = None

    def abort(self) -> None:
        self._aborted.set()

    def close(self) -> None:
        if self._actor is not None:
            ray.wait([self._actor.stop.remote()], timeout=1)
            self._kill_actor()

    def _finishes(self, reference: Any, seconds: float = float("inf")) -> bool:
        end = monotonic() + seconds
        while not ray.wait([reference], timeout=_POLL_SECONDS)[0]:
            if self._aborted.is_set():
                raise DeviceLost("its node is gone")
            if monotonic() > end:
                return False
        return True

    def _result(self, reference: Any) -> Any:
        try:
            self._finishes(reference)
            return result_of(reference)
        except DeviceLost:
            self._kill_actor()  # if it is only out of reach, it must not go on without its lease
            raise

    def _kill_actor(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
            self._actor = None
