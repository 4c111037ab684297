"""A Ray cluster as a server's devices: one slot for each model, for as long as a node has it."""

import logging
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from metasched.database.job_records import Device
from metasched.errors import MetaschedError, TargetError
from metasched.records import digest
from metasched.service.device_slots import DeviceSlot, DeviceSlots, answers_to
from metasched.target import Target
from metasched.workers.worker import Worker

_LOOK_SECONDS, _RETRY_SECONDS, _SURVEY_SECONDS = 5, 30, 120
log = logging.getLogger("metasched.service")


def ray_environment() -> dict[str, str]:
    """A worker has a temporary folder of its own, where Ray would not find the cluster that `auto` means."""
    return {"RAY_TMPDIR": os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()}


class Surveyor:
    """In a process of its own, because Ray ends a process whose cluster has gone."""

    def __init__(self) -> None:
        self._connection: ExitStack | None = None

    def look(self, address: str) -> tuple[str, list[Target], list[str]]:
        """The address of the cluster's head, its models, and why any nodes are left out."""
        if self._connection is None:
            from metasched.cluster.connection import connected

            self._connection = ExitStack()
            self._connection.enter_context(connected(address))
            from metasched.cluster.live_nodes import LiveNodes

            self._live_nodes = LiveNodes()
        import ray

        end = time.monotonic() + _SURVEY_SECONDS
        self._live_nodes.refresh()
        while not self._live_nodes.complete and time.monotonic() < end:
            time.sleep(0.1)
            self._live_nodes.refresh()
        models = dict.fromkeys(device for node in self._live_nodes.nodes for device in node.devices)
        return ray.get_runtime_context().gcs_address, list(models), self._live_nodes.notes


class _Cluster:
    def __init__(self, address: str, targets: Sequence[str]) -> None:
        self._address, self._targets = address, [name.strip().lower() for name in targets]
        self.worker = Worker("metasched.service.cluster_slots:Surveyor", environment=ray_environment())
        self.slots: list[DeviceSlot] = []
        self.stopping = threading.Event()
        self._noted: set[str] = set()

    def look(self) -> None:
        head, models, notes = self.worker.call("look", self._address, timeout=2 * _SURVEY_SECONDS)
        for note in set(notes) - self._noted:
            log.warning("%s", note)
        self._noted.update(notes)
        place = f"ray {head}"
        devices = [Device(place, digest(model.identity()), place, model.kind, model) for model in models]
        self.slots = [
            DeviceSlot(device, tuner_options={"ray": self._address}, environment=ray_environment())
            for device in devices
            if not self._targets or any(answers_to(device, name) for name in self._targets)
        ]

    def keep_looking(self) -> None:
        pause = _LOOK_SECONDS
        while not self.stopping.wait(pause):
            try:
                self.look()
                pause = _LOOK_SECONDS
            except MetaschedError as error:
                if pause == _LOOK_SECONDS and not self.stopping.is_set():
                    log.warning("jobs wait for the Ray cluster to come back: %s", error)
                self.worker.stop()
                self.slots, pause = [], _RETRY_SECONDS


@contextmanager
def cluster_slots(address: str, targets: Sequence[str]) -> Iterator[DeviceSlots]:
    """The cluster must answer at first. Nodes may join and leave afterwards."""
    cluster = _Cluster(address, targets)
    with ExitStack() as cleanup:
        cleanup.callback(cluster.worker.stop)
        cluster.look()
        if targets and not cluster.slots:
            raise TargetError(f"the cluster has no device for {' or '.join(targets)}; leave out --target")
        (
            thread := threading.Thread(target=cluster.keep_looking, name="metasched-cluster", daemon=True)
        ).start()
        for step in (thread.join, cluster.worker.kill, cluster.stopping.set):
            cleanup.callback(step)
        yield lambda: cluster.slots
