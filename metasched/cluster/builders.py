"""Builds as Ray tasks, on the nodes that can compile for the target."""

import queue
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import cloudpickle
import ray

from metasched.cluster import on_node
from metasched.cluster.calls import on_nodes, result_of
from metasched.cluster.live_nodes import LiveNodes
from metasched.cluster.nodes import Node
from metasched.errors import MachineError, TuningError
from metasched.measure.runner_pool import MOST_ATTEMPTS, DeviceLost
from metasched.records import Decisions
from metasched.runtime.artifact import Artifact
from metasched.target import Target
from metasched.workload import Workload

if TYPE_CHECKING:
    from metasched.spaces import Space

_POLL_SECONDS = 0.02

# Ray repeats a task whose worker or node dies, and not one that raises.
_build = ray.remote(num_cpus=1, max_retries=MOST_ATTEMPTS - 1)(on_node.build)


@dataclass
class _Order:
    arguments: tuple[Any, ...]
    future: Future[Artifact] = field(default_factory=Future)
    reference: Any = None
    node_ids: frozenset[str] = frozenset()  # where it may run


class RayBuilders:
    def __init__(self, live_nodes: LiveNodes, target: Target) -> None:
        self._live_nodes, self._target = live_nodes, target
        self.failure: Exception | None = None  # while set, builds fail with it
        self._inbox: queue.SimpleQueue[_Order | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._dispatch, name="metasched-build", daemon=True)
        self._thread.start()

    @property
    def nodes(self) -> list[Node]:
        return [node for node in self._live_nodes.nodes if node.builds_for(self._target)]

    @property
    def size(self) -> int:
        return max(1, sum(int(node.cpus) for node in self.nodes))

    def warm_up(self, count: int) -> None:
        """Ray starts workers as tasks need them."""

    def submit(
        self, workload: Workload, target: Target, space: "str | Space", decisions: Decisions
    ) -> Future[Artifact]:
        sent = space if isinstance(space, str) else cloudpickle.dumps(space)
        self._inbox.put(order := _Order((workload, target, sent, decisions)))
        return order.future

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _dispatch(self) -> None:
        orders: list[_Order] = []
        while True:
            try:
                if (new := self._inbox.get(timeout=_POLL_SECONDS if orders else None)) is None:
                    break
                orders.append(new)
            except queue.Empty:
                pass
            if self._inbox.empty():
                node_ids = frozenset(node.id for node in self.nodes)
                orders = [order for order in orders if self._still_open(order, node_ids)]
        self.failure = TuningError("the tuner was closed")
        for order in orders:
            self._still_open(order, frozenset())

    def _still_open(self, order: _Order, node_ids: frozenset[str]) -> bool:
        try:
            self._advance(order, node_ids)
        except Exception as error:
            with suppress(InvalidStateError):  # cancelled meanwhile
                order.future.set_exception(error)
        if order.future.done() and order.reference is not None:
            ray.cancel(order.reference)
        return not order.future.done()

    def _advance(self, order: _Order, node_ids: frozenset[str]) -> None:
        if failure := self.failure:
            raise failure
        if order.reference is not None and ray.wait([order.reference], timeout=0)[0]:
            reference, order.reference = order.reference, None
            try:
                order.future.set_result(result_of(reference))
            except DeviceLost as error:
                if order.node_ids & node_ids:
                    raise MachineError(
                        f"gave up on a build after {MOST_ATTEMPTS} attempts: {error}"
                    ) from error
        elif node_ids and not order.node_ids & node_ids:
            # It is new, or all its nodes have died and others have joined.
            if order.reference is not None:
                ray.cancel(order.reference)
            order.node_ids = node_ids
            order.reference = _build.options(label_selector=on_nodes(node_ids)).remote(*order.arguments)
