"""The trained health model, as it is stored in a calibration. The field names are keys of that file."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from sysuq_ros.core.arrays import IntArray, RecordArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.jit import jit
from sysuq_ros.core.settings import Settings
from sysuq_ros.monitor.image_features import Float32Array
from sysuq_ros.monitor.map_network import MapModel

NO_SYMPTOM = "unchanged"
LEAF = -1
NODE_DTYPE = np.dtype([("feature", np.int32), ("value", np.float32), ("right", np.int32)])
STORED_DECIMALS = 5  # of a threshold, a leaf or a weight


class TreeEnsemble(Settings):
    """Boosted regression trees as plain arrays, which are stored as JSON and evaluated without scikit-learn.

    Nodes are in preorder: a split's left child is the next node, and takes the values up to its threshold.
    """

    features: tuple[str, ...]
    base: float
    roots: tuple[int, ...]
    feature: tuple[int, ...]  # by node, as are the next two: an index into `features`, or LEAF
    value: tuple[float, ...]  # a split's threshold, or a leaf's term of the sum
    right: tuple[int, ...]  # the offset of the right child

    @model_validator(mode="after")
    def _validate_indices(self) -> "TreeEnsemble":
        """Check every index here, because the compiled traversal checks none."""
        node_count = len(self.feature)
        if not (
            len(self.value) == len(self.right) == node_count
            and all(0 <= root < node_count for root in self.roots)
            and all(
                feature == LEAF or (0 <= feature < len(self.features) and 0 < right < node_count - node)
                for node, (feature, right) in enumerate(zip(self.feature, self.right, strict=True))
            )
        ):
            raise ValueError("its trees are damaged, with an index out of range: run `sysuq calibrate` again")
        return self

    @classmethod
    def from_regressor(cls, regressor: Any, features: Sequence[str]) -> "TreeEnsemble":
        """Convert scikit-learn's HistGradientBoostingRegressor, whose nodes are in preorder too."""
        trees = [tree.nodes for (tree,) in regressor._predictors]
        nodes = np.concatenate(trees)
        node_indices = np.concatenate([np.arange(len(tree)) for tree in trees])
        is_leaf = nodes["is_leaf"].astype(bool)
        return cls(
            features=tuple(features),
            base=regressor._baseline_prediction.item(),
            roots=np.flatnonzero(node_indices == 0).tolist(),
            feature=np.where(is_leaf, LEAF, nodes["feature_idx"]).tolist(),
            value=np.where(is_leaf, nodes["value"], nodes["num_threshold"]).round(STORED_DECIMALS).tolist(),
            right=np.where(is_leaf, 0, nodes["right"] - node_indices).tolist(),
        )

    def create_predictor(self, column_names: Sequence[str]) -> Callable[[Float32Array], float]:
        """Return a function from one row with `column_names` to a fraction from 0 to 1."""
        nodes = np.empty(len(self.feature), NODE_DTYPE)
        nodes["feature"] = np.append(find_feature_indices(self.features, column_names), LEAF)[list(self.feature)]
        nodes["value"] = self.value
        nodes["right"] = self.right
        roots = np.array(self.roots, np.int64)
        base = self.base
        return lambda row: min(max(base + _sum_leaves(nodes, roots, row), 0.0), 1.0)


class HealthLimits(Settings):
    health: float = Field(ge=0, lt=1, description="Health below this raises an alarm.")
    lasting: float = Field(ge=0, lt=1, description="The absolute estimate that maps to the `health` limit.")
    change: float | None = Field(None, ge=0, lt=1, description="The same for the relative one; by default, `health`.")
    trees_may_lower: bool = Field(False, description="Whether the trees' estimate is averaged with the map's.")
    health_map: float | None = Field(None, gt=0, lt=1, description="A cell of the map below this is blind.")


class SymptomClassifier(Settings):
    """A linear classifier of how a degraded image looks. It affects only the text of an alarm's cause."""

    features: tuple[str, ...]
    looks: tuple[str, ...] = Field(min_length=1)  # the symptoms
    weights: tuple[tuple[float, ...], ...]  # a row per symptom: the weights of `features`, then the intercept

    @model_validator(mode="after")
    def _validate_shape(self) -> "SymptomClassifier":
        if list(map(len, self.weights)) != [len(self.features) + 1] * len(self.looks):
            raise ValueError("the shape of weights does not match features and looks: run `sysuq calibrate` again")
        return self


class FaultCheck(Settings):
    """The case counts of one perturbation type, on held-out video."""

    harmful: int  # the detector lost over half of its confident boxes
    harmful_flagged: int
    harmless: int  # it retained over 90%
    harmless_flagged: int


class HealthCheck(Settings):
    left_out: str  # the unit of cross-validation: "recordings", or "stretches" (segments) if there were too few
    clean_frames: int
    false_alarms: int
    faults: dict[str, FaultCheck]


class HealthModel(Settings):
    lasting: TreeEnsemble  # the absolute estimate
    change: TreeEnsemble  # the relative estimate
    usual_moves: dict[str, PositiveFloat]  # each global feature's nominal change over a second of clean video
    symptoms: SymptomClassifier
    limits: HealthLimits
    check: HealthCheck | None = None
    health_map: MapModel | None = None  # without it, the estimates have only image statistics and scores

    @model_validator(mode="after")
    def _validate_map_limits(self) -> "HealthModel":
        if (self.health_map is None) != (self.limits.health_map is None):
            raise ValueError("it has only one of a health map and its limit: run `sysuq calibrate` again")
        if self.health_map and 0 in (self.limits.health, self.limits.lasting, self.limits.change):
            raise ValueError("with a health map, its limits must be above 0: run `sysuq calibrate` again")
        return self


def find_feature_indices(stored_names: Sequence[str], column_names: Sequence[str]) -> IntArray:
    """Return the index in `column_names` of each of `stored_names`."""
    if unknown_names := set(stored_names) - set(column_names):
        raise InputError(f"the calibration uses '{min(unknown_names)}', which this release lacks: upgrade sysuq_ros")
    return np.array([column_names.index(name) for name in stored_names], np.int64)


@jit
def _sum_leaves(nodes: RecordArray, roots: IntArray, row: Float32Array) -> float:
    total = 0.0
    for index in roots:
        while nodes[index].feature != LEAF:
            index += 1 if row[nodes[index].feature] <= nodes[index].value else nodes[index].right
        total += nodes[index].value
    return total
