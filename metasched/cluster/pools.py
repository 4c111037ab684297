"""A cluster as a place to tune: the devices of one model, for as long as they come and go."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from metasched.cluster.builders import RayBuilders
from metasched.cluster.device import RayDevice
from metasched.cluster.live_nodes import LiveNodes
from metasched.cluster.nodes import choose_target
from metasched.errors import MachineError, TargetError, summary
from metasched.measure.pools import WorkerPools
from metasched.measure.runner_pool import RunnerPool
from metasched.target import Target
from metasched.version import check_tvm

# With no device or no builder left, a job waits this long for a node to join.
PATIENCE_SECONDS = 300.0
_SURVEY_SECONDS = 120
_REFRESH_SECONDS = 0.5
log = logging.getLogger("metasched")


@contextmanager
def cluster_pools(name: str | Target, timeout: float | None) -> Iterator[WorkerPools]:
    """This process must be connected."""
    check_tvm()
    live_nodes, end = LiveNodes(), time.monotonic() + _SURVEY_SECONDS
    live_nodes.refresh()
    while not live_nodes.complete and time.monotonic() < end:
        time.sleep(0.05)
        live_nodes.refresh()
    target = choose_target(name, live_nodes.nodes, live_nodes.notes)
    if not any(node.builds_for(target) for node in live_nodes.nodes):
        raise TargetError(f"no node can compile for {target}; give one with the cuda extra some CPUs")
    memory = min(node.facts.memory_bytes[target] for node in live_nodes.nodes if target in node.devices)
    with ExitStack() as resources:
        builders = resources.enter_context(closing(RayBuilders(live_nodes, target)))
        runners = resources.enter_context(closing(RunnerPool()))
        resources.enter_context(closing(_Watch(live_nodes, target, timeout, builders, runners)))
        yield WorkerPools(target, builders, runners, memory)


class _Watch:
    """Keeps the pool's devices in step with the nodes."""

    def __init__(
        self,
        live_nodes: LiveNodes,
        target: Target,
        timeout: float | None,
        builders: RayBuilders,
        runners: RunnerPool,
    ) -> None:
        self._live_nodes, self._target, self._timeout = live_nodes, target, timeout
        self._builders, self._runners = builders, runners
        self._devices: dict[tuple[str, int], RayDevice] = {}
        self._stalled_since: float | None = None
        self._update_devices()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="metasched-watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._stop.wait(_REFRESH_SECONDS):
            try:
                self._live_nodes.refresh()
                self._update_devices()
                working = self._runners.has_devices and self._builders.nodes
                self._note_stall(None if working else f"no node is left for {self._target}")
            except Exception as error:
                self._note_stall(f"the cluster does not answer ({summary(error)})")

    def _update_devices(self) -> None:
        target = self._target
        present = {
            (node.id, number): node
            for node in self._live_nodes.nodes
            for number in range(node.devices.count(target))
        }
        for key in self._devices.keys() - present.keys():
            log.warning("%s is gone, and its work is repeated elsewhere", self._devices[key])
            self._runners.remove(self._devices.pop(key))
        for key in present.keys() - self._devices.keys():
            self._devices[key] = RayDevice(present[key], target, self._timeout, on_gpu=target.kind == "cuda")
            self._runners.add(self._devices[key])

    def _note_stall(self, cause: str | None) -> None:
        if cause is None:
            self._stalled_since = self._builders.failure = None
        elif self._stalled_since is None:
            self._stalled_since = time.monotonic()
            log.warning("%s; waiting up to %g s", cause, PATIENCE_SECONDS)
        elif time.monotonic() - self._stalled_since > PATIENCE_SECONDS:
            error = MachineError(f"{cause}; finished trials are stored, and the same command resumes")
            self._builders.failure = error
            self._runners.fail_waiting(error)
