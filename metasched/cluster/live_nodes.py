"""Follows the cluster's nodes as they join and die."""

import logging
from typing import Any

import ray

from metasched.cluster import on_node
from metasched.cluster.calls import on_nodes, result_of
from metasched.cluster.nodes import Facts, Node
from metasched.errors import MetaschedError, TargetError
from metasched.measure.runner_pool import MOST_ATTEMPTS, DeviceLost

log = logging.getLogger("metasched")

_survey = ray.remote(num_cpus=0, max_retries=MOST_ATTEMPTS)(on_node.survey)
# A worker that has initialised CUDA would keep seeing every GPU, so it is not used again.
_survey_with_gpus = ray.remote(num_cpus=0, max_retries=MOST_ATTEMPTS, max_calls=1)(on_node.survey)


class LiveNodes:
    """One thread refreshes it, and any may read `nodes`."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.notes: list[str] = []  # on what was left out, and why
        self._surveys: dict[str, Any] = {}
        self._seen: set[str] = set()

    @property
    def complete(self) -> bool:
        """Whether every node has answered."""
        return not self._surveys

    def refresh(self) -> None:
        alive = {entry["NodeID"]: entry for entry in ray.nodes() if entry["Alive"]}
        for node_id, entry in alive.items():
            gpus, cpus = (entry["Resources"].get(name, 0) for name in ("GPU", "CPU"))
            if node_id not in self._seen and (cpus or gpus):
                self._seen.add(node_id)
                survey = (_survey_with_gpus if gpus else _survey).options(label_selector=on_nodes([node_id]))
                self._surveys[node_id] = survey.remote(gpus > 0)
        nodes = [node for node in self.nodes if node.id in alive]
        for node_id, reference in list(self._surveys.items()):
            if node_id not in alive:
                ray.cancel(self._surveys.pop(node_id))
            elif ray.wait([reference], timeout=0)[0]:
                nodes += self._admit(alive[node_id], self._surveys.pop(node_id))
        self.nodes = nodes

    def _admit(self, entry: dict[str, Any], survey: Any) -> list[Node]:
        name, resources = f"node {entry['NodeManagerHostname']} ({entry['NodeID'][:8]})", entry["Resources"]
        try:
            facts: Facts = result_of(survey)
            _check_software(facts)
        except (MetaschedError, DeviceLost) as error:
            self._note(f"{name} is left out: {error}")
            return []
        node = Node(entry["NodeID"], name, resources.get("CPU", 0), int(resources.get("GPU", 0)), facts)
        if node.unusable_gpus:
            self._note(f"{name}: {node.unusable_gpus}")
        return [node]

    def _note(self, text: str) -> None:
        self.notes.append(text)
        log.warning("%s", text)


def _check_software(facts: Facts) -> None:
    for name, version in on_node.software().items():
        if (theirs := facts.software.get(name)) != version:
            raise TargetError(f"it has {name} {theirs}, and this machine {version}; install the same")
