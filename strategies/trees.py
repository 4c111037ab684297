"""Boosted trees that XGBoost fits and NumPy evaluates, so that a first batch waits for no slow import."""

import gzip
import json
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

Features = Mapping[str, float]

# One thread, so that a seed gives the same model everywhere, and no thread spins while a CPU kernel is timed.
_SETTINGS = {"nthread": 1, "base_score": 0.0, "max_bin": 64, "colsample_bynode": 0.6, "seed": 0}
_IMPORTING = threading.Lock()


def import_xgboost() -> Any:
    """Programs keep TVM from importing PyTorch with a None in `sys.modules`, on which this import fails."""
    modules: dict[str, Any] = sys.modules
    with _IMPORTING:
        if blocked := "xgboost" not in modules and modules.get("torch", ...) is None:
            del modules["torch"]
        try:
            import xgboost
        finally:
            if blocked:
                modules.setdefault("torch", None)
    return xgboost


def preload_xgboost() -> None:
    """In the background, unless PyTorch is blocked: other threads must not find the block lifted."""
    if sys.modules.get("torch", ...) is not None:
        threading.Thread(target=import_xgboost).start()


@dataclass(frozen=True)
class Trees:
    """A model of the logarithm of time, up to a constant for each workload.

    The arrays run over the nodes of all trees. A node's children are neighbours, and a leaf's `left` is 0.
    """

    names: Sequence[str]
    roots: Any
    left: Any
    feature: Any
    value: Any  # a leaf's result, or the threshold below which a row goes left
    missing_goes_left: Any

    @classmethod
    def fit(
        cls,
        rows: Sequence[Features],
        errors: Any,
        weights: Any,
        groups: Any,
        settings: tuple[dict[str, Any], int],
    ) -> Self:
        def gradient(predicted: Any, _: Any) -> tuple[Any, Any]:
            # Only differences within a workload matter, so each workload's mean error is forgiven.
            residual = predicted - errors
            residual = (
                residual - (np.bincount(groups, weights * residual) / np.bincount(groups, weights))[groups]
            )
            return weights * np.clip(residual, -0.2, 0.2), weights

        xgboost, names = import_xgboost(), sorted({name for row in rows for name in row})
        data = xgboost.DMatrix(feature_matrix(rows, names), nthread=1)
        return cls.of(names, xgboost.train(_SETTINGS | settings[0], data, settings[1], obj=gradient))

    @classmethod
    def of(cls, names: Sequence[str], booster: Any) -> Self:
        trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
        sizes = [len(tree["left_children"]) for tree in trees]
        roots = np.cumsum([0, *sizes[:-1]])

        def joined(key: str, dtype: Any) -> Any:
            return np.array([value for tree in trees for value in tree[key]], dtype)

        left = joined("left_children", int)
        return cls(
            names,
            roots,
            np.where(left < 0, 0, left + np.repeat(roots, sizes)),
            joined("split_indices", int),
            joined("split_conditions", np.float32),
            joined("default_left", bool),
        )

    def plus(self, other: "Trees") -> Self:
        """One model that predicts the sum of the two."""
        names, count = sorted({*self.names, *other.names}), len(self.left)
        return type(self)(
            names,
            np.concatenate([self.roots, other.roots + count]),
            np.concatenate([self.left, np.where(other.left, other.left + count, 0)]),
            np.concatenate([np.searchsorted(names, each.names)[each.feature] for each in (self, other)]),
            np.concatenate([self.value, other.value]),
            np.concatenate([self.missing_goes_left, other.missing_goes_left]),
        )

    def only_with(self, name: str) -> Self:
        """The same model for rows that have this feature, and 0 for all others."""
        # Each tree gets a new root, whose children are a leaf of 0 and a copy of the old root.
        gates = len(self.left) + 3 * np.arange(len(self.roots))

        def extended(nodes: Any, gate: Any) -> Any:
            added = np.stack(np.broadcast_arrays(gate, 0, nodes[self.roots]), axis=1)
            return np.concatenate([nodes, added.ravel().astype(nodes.dtype)])

        return type(self)(
            self.names,
            gates,
            extended(self.left, gates + 1),
            extended(self.feature, self.names.index(name)),
            extended(self.value, 0.5),
            extended(self.missing_goes_left, True),
        )

    def predict(self, rows: Sequence[Features]) -> Any:
        matrix = feature_matrix(rows, self.names)
        nodes = np.tile(self.roots, len(rows))  # one for each row and tree
        walking = np.flatnonzero(self.left[nodes])
        while walking.size:
            at = nodes[walking]
            found = matrix[walking // len(self.roots), self.feature[at]]
            goes_left = np.where(np.isnan(found), self.missing_goes_left[at], found < self.value[at])
            nodes[walking] = at = self.left[at] + ~goes_left
            walking = walking[self.left[at] > 0]
        return self.value[nodes].reshape(len(rows), len(self.roots)).sum(axis=1)

    def save(self, path: Path) -> None:
        model = {name: np.asarray(values).tolist() for name, values in vars(self).items()}
        # The shortest digits that give the same float32 again, which makes the file a third smaller.
        model["value"] = [float(str(each)) for each in self.value.astype(np.float32)]
        path.write_bytes(gzip.compress(json.dumps(model, separators=(",", ":")).encode(), mtime=0))

    @classmethod
    def load(cls, path: Path) -> Self:
        model = json.loads(gzip.decompress(path.read_bytes()))
        names, value = model.pop("names"), np.array(model.pop("value"), np.float32)
        return cls(names, value=value, **{name: np.array(values) for name, values in model.items()})


def feature_matrix(rows: Sequence[Features], names: Sequence[str]) -> Any:
    return np.array([[row.get(name, np.nan) for name in names] for row in rows], np.float32)
