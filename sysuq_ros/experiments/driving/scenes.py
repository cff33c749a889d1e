"""Driving scenes: vehicle tracks at 2 Hz, and the lane graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from sysuq_ros.core.arrays import BoolArray, FloatArray
from sysuq_ros.experiments.driving.dynamics import subtract_angles

LANE_POINT_SPACING_M = 1.0


def resample_centerline(vertices: FloatArray) -> FloatArray:
    """Return evenly spaced (x, y, heading) points along the polyline `vertices`."""
    arc_lengths = np.append(0, np.linalg.norm(np.diff(vertices, axis=0), axis=1).cumsum())
    sample_lengths = np.linspace(0, arc_lengths[-1], max(round(arc_lengths[-1] / LANE_POINT_SPACING_M), 1) + 1)
    x, y = (np.interp(sample_lengths, arc_lengths, coordinates) for coordinates in vertices.T)
    return np.column_stack((x, y, np.arctan2(np.gradient(y), np.gradient(x))))


class LaneGraph:
    """The points of all lanes, each with its lane index and `links` to its predecessor and successor (-1 if none)."""

    def __init__(self, lanes: Mapping[str, FloatArray], successors: Mapping[str, Sequence[str]]) -> None:
        """Each of `lanes` holds (x, y, heading) points in driving order. Unknown `successors` are ignored."""
        self.points = np.concatenate(list(lanes.values()))
        point_counts = [len(points) for points in lanes.values()]
        self.lane_indices = np.repeat(np.arange(len(lanes)), point_counts)
        self.tree = KDTree(self.points[:, :2])
        first_indices = dict(zip(lanes, np.cumsum([0, *point_counts]).tolist(), strict=False))
        last_indices = {name: first_index + len(lanes[name]) - 1 for name, first_index in first_indices.items()}
        self.links = np.arange(len(self.points))[:, None] + np.array([-1, 1])
        self.links[list(first_indices.values()), 0] = self.links[list(last_indices.values()), 1] = -1

        # At a fork or a merge, the straightest connection is written last, and overwrites the others.
        edges = [(source, target) for source in lanes for target in successors.get(source, ()) if target in lanes]
        edges.sort(key=lambda edge: -abs(subtract_angles(lanes[edge[1]][-1, 2], lanes[edge[0]][0, 2])))
        for source, target in edges:
            self.links[last_indices[source], 1] = first_indices[target]
            self.links[first_indices[target], 0] = last_indices[source]


@dataclass(frozen=True)
class Scene:
    name: str
    poses: FloatArray  # vehicle x frame x (x, y, heading); NaN where a vehicle is not observed
    ego_index: int  # the recording vehicle, or -1
    scored_mask: BoolArray  # vehicle x frame: the predictions that count in the predictor's metrics
    lanes: LaneGraph | None
