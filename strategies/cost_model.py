"""Ranks the kernels of one workload: the space's estimate, a shipped prior, and a correction from trials."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metasched.strategies.base import Observation
from metasched.strategies.features import kernel_features
from metasched.strategies.trees import Features, Trees
from metasched.target import Target
from metasched.workload import Matmul

# How much slower than a workload's best a kernel can count as, and what a failure counts as.
_WORST_RATIO = 4.0
_PRIOR = (
    {
        "grow_policy": "lossguide",
        "max_depth": 0,
        "max_leaves": 40,
        "eta": 0.15,
        "min_child_weight": 3,
        "lambda": 3,
    },
    400,
)
_REFINEMENT = _PRIOR[0] | {"max_leaves": 24, "eta": 0.1}, 200
_ONE_SPACE = _REFINEMENT[0] | {"max_leaves": 12}, 120
_CORRECTION = {"max_depth": 4, "eta": 0.2, "min_child_weight": 1.5, "lambda": 3}, 30
_OTHER_WORKLOADS = 0.3  # their trials' weight beside this one's


def prior_path(arch: str, space: str = "") -> Path:
    """With a space, of the trees that refine the prior for its kernels alone."""
    return Path(__file__).parent / f"prior_{arch}{space and '-'}{space}.json.gz"


@functools.cache
def shipped_prior(arch: str) -> Trees | None:
    if not (general := prior_path(arch)).exists():
        return None
    refinements = sorted(general.parent.glob(prior_path(arch, "*").name))
    return functools.reduce(Trees.plus, map(Trees.load, [general, *refinements]))


class CostModel:
    def __init__(self, target: Target, prior: Trees | None) -> None:
        self._target = target
        self._layers = [prior] if prior else []
        self._shipped = len(self._layers)

    def knows(self, space: str) -> bool:
        return any(space in layer.names for layer in self._layers)

    def predict(self, rows: Sequence[Features]) -> Any:
        """Lower is faster; a difference of 0.01 is about one percent."""
        estimates = np.array([row["estimate"] for row in rows])
        return estimates + sum(layer.predict(rows) for layer in self._layers)

    def update(self, observations: Sequence[Observation], focus: Matmul) -> None:
        """Replaces the correction with one that is fitted to these trials."""
        del self._layers[self._shipped :]
        if trees := self._fit(observations, focus, _CORRECTION):
            self._layers.append(trees)

    def fit_prior(self, observations: Sequence[Observation]) -> Trees | None:
        """A new prior, or the model's own one refined by these trials."""
        if not self._layers:
            return self._fit(observations, None, _PRIOR)
        refinement = self._fit(observations, None, _REFINEMENT)
        return refinement and functools.reduce(Trees.plus, [*self._layers, refinement])

    def fit_space(self, observations: Sequence[Observation], space: str) -> Trees | None:
        """Trees that correct the model for one space, and leave the order of all other kernels as it is."""
        trees = self._fit([each for each in observations if each.space.name == space], None, _ONE_SPACE)
        return trees and trees.only_with(space)

    def _fit(
        self, observations: Sequence[Observation], focus: Matmul | None, settings: tuple[dict[str, Any], int]
    ) -> Trees | None:
        best: dict[Matmul, float] = {}
        for each in observations:
            if each.seconds:
                best[each.workload] = min(each.seconds, best.get(each.workload, each.seconds))
        if not (usable := [each for each in observations if each.workload in best]):
            return None
        rows = [kernel_features(each.workload, self._target, each.space, each.decisions) for each in usable]
        ratios = np.minimum([(each.seconds or np.inf) / best[each.workload] for each in usable], _WORST_RATIO)
        numbers = {workload: number for number, workload in enumerate(best)}
        groups = np.array([numbers[each.workload] for each in usable])
        # The order of the fast kernels matters; of the slow ones, only that they are slow.
        weights = np.maximum(ratios**-4, 0.3)
        if focus:
            weights *= np.where(groups == numbers.get(focus, -1), 1, _OTHER_WORKLOADS)
        return Trees.fit(rows, np.log(ratios) - self.predict(rows), weights, groups, settings)
