"""Read driving scenes in the nuScenes layout of docs/reference/experiments.md, or as Argoverse 2 scenarios."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.errors import InputError, summarize_error
from sysuq_ros.core.files import read_json
from sysuq_ros.experiments.driving.scenes import LaneGraph, Scene, resample_centerline
from sysuq_ros.recordings.csv_tables import read_table

NUSCENES_EGO_ID = 99
NUSCENES_COLUMNS = (0, 1, 13, 15, 16, 17)  # frame, vehicle id, x, y, heading, scored
MAX_POSE_COUNT = 2_000_000  # vehicles times frames, in one scene
ARGOVERSE_STEPS_PER_FRAME = 5  # 10 Hz to 2 Hz
ARGOVERSE_MIN_SCORED_CATEGORY = 2  # the scored and the focal tracks


def read_scenes(directory: Path, split: str) -> tuple[list[Scene], list[Path]]:
    """Return the scenes in `directory`, and the files that were read. `split` applies to the nuScenes layout only."""
    scenario_paths = [] if (directory / "label").is_dir() else sorted(directory.glob("**/scenario_*.parquet"))
    if not scenario_paths:
        return _read_nuscenes(directory, split)
    map_paths = [
        path.with_name(path.stem.replace("scenario_", "log_map_archive_") + ".json") for path in scenario_paths
    ]
    return list(map(_read_argoverse_scene, scenario_paths, map_paths)), scenario_paths + map_paths


def _read_nuscenes(directory: Path, split: str) -> tuple[list[Scene], list[Path]]:
    label_paths = sorted((directory / "label" / split).glob("*.txt"))
    if not label_paths:
        raise InputError(
            f"{directory} has no label/{split}/*.txt and no scenario_*.parquet: check the directory and the split"
        )
    table = read_table(directory / "scenes.csv", ("scene", "city"))
    city_by_scene = dict(
        zip(map(str.lower, table.get_text_column("scene")), table.get_text_column("city"), strict=True)
    )
    map_path_by_city = {path.stem.lower(): path for path in directory.glob("lanes/*.json")}
    map_paths = {}
    for path in label_paths:
        if city := city_by_scene.get(path.stem.lower()):
            if city.lower() not in map_path_by_city:
                raise InputError(f"{table.path} names the city {city!r}, which has no map in lanes/: add its .json")
            map_paths[path] = map_path_by_city[city.lower()]
    read_cached_lanes = cache(_read_lane_graph)
    scenes = [
        _build_scene(
            path,
            _read_pose_rows(path),
            NUSCENES_EGO_ID,
            read_cached_lanes(map_paths[path]) if path in map_paths else None,
        )
        for path in label_paths
    ]
    return scenes, [*label_paths, directory / "scenes.csv", *sorted(set(map_paths.values()))]


def _read_pose_rows(path: Path) -> FloatArray:
    """Return the validated NUSCENES_COLUMNS of a label file."""
    table = read_table(path)
    rows = table.parse_columns(NUSCENES_COLUMNS)
    invalid_mask = ~np.isfinite(rows).all(axis=1) | (rows[:, 0] % 1 != 0)
    if invalid_mask.any():
        line_number = table.rows[invalid_mask.argmax()].line_number
        raise InputError(f"{path}, line {line_number}: the frame number must be an integer, and the pose finite")
    _, first_indices = np.unique(rows[:, :2], axis=0, return_index=True)
    if len(first_indices) < len(rows):
        index = np.setdiff1d(np.arange(len(rows)), first_indices)[0]
        frame, vehicle_id = rows[index, :2]
        raise InputError(
            f"{path}, line {table.rows[index].line_number}: "
            f"vehicle {vehicle_id:.15g} occurs twice in frame {frame:.15g}: remove one row"
        )
    return rows


def _build_scene(path: Path, rows: FloatArray, ego_id: float, lanes: LaneGraph | None) -> Scene:
    """Build the scene of the file `path` from `rows` of (frame, vehicle id, x, y, heading, scored)."""
    if len(rows) == 0:
        raise InputError(f"{path} contains no vehicles: remove the file")
    vehicle_ids, vehicle_indices = np.unique(rows[:, 1], return_inverse=True)
    frames = rows[:, 0] - rows[:, 0].min()
    frame_count = frames.max() + 1
    if len(vehicle_ids) * frame_count > MAX_POSE_COUNT:
        raise InputError(
            f"{path} has {len(vehicle_ids)} vehicles over {frame_count:.0f} frames: split it into shorter scenes"
        )
    poses = np.full((len(vehicle_ids), int(frame_count), 3), np.nan)
    poses[vehicle_indices, frames.astype(int)] = rows[:, 2:5]
    scored_mask = np.zeros(poses.shape[:2], bool)
    scored_mask[vehicle_indices, frames.astype(int)] = (rows[:, 5] == 1) & (rows[:, 1] != ego_id)
    ego_index = int(np.argmax(vehicle_ids == ego_id)) if ego_id in vehicle_ids else -1
    return Scene(path.stem, poses, ego_index, scored_mask, lanes)


def _read_lane_graph(path: Path) -> LaneGraph:
    content = read_json(path)
    try:
        lanes = {
            name: np.array(lane["points"], np.float64).reshape(len(lane["points"]), 3) for name, lane in content.items()
        }
        return LaneGraph(lanes, {name: lane.get("successors", ()) for name, lane in content.items()})
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise InputError(
            f"{path} is not a valid lane map ({summarize_error(error)}): give each lane `points` of [x, y, heading]"
        ) from None


def _read_argoverse_scene(scenario_path: Path, map_path: Path) -> Scene:
    if not find_spec("pyarrow"):
        raise InputError("Argoverse 2 requires pyarrow: install the extra with pip install '.[argoverse]'")
    import pyarrow
    from pyarrow import parquet

    map_content = read_json(map_path)
    try:
        table = {name: np.array(values) for name, values in parquet.read_table(scenario_path).to_pydict().items()}
        track_ids, vehicle_indices = np.unique(table["track_id"], return_inverse=True)
        columns = (
            table["timestep"] / ARGOVERSE_STEPS_PER_FRAME,
            vehicle_indices,
            table["position_x"],
            table["position_y"],
            table["heading"],
            table["object_category"] >= ARGOVERSE_MIN_SCORED_CATEGORY,
        )
        is_vehicle = np.isin(table["object_type"], ("vehicle", "bus"))
        rows = np.column_stack(columns)[(table["timestep"] % ARGOVERSE_STEPS_PER_FRAME == 0) & is_vehicle]
        segments = {name: lane for name, lane in map_content["lane_segments"].items() if lane["lane_type"] != "BIKE"}
        centerlines = {
            name: resample_centerline(np.array([(point["x"], point["y"]) for point in lane["centerline"]]))
            for name, lane in segments.items()
        }
        successors = {name: list(map(str, lane["successors"])) for name, lane in segments.items()}
        lanes = LaneGraph(centerlines, successors) if centerlines else None
    except (pyarrow.ArrowException, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{scenario_path} or its map is not in the Argoverse 2 format ({summarize_error(error)}): download it again"
        ) from None
    return _build_scene(scenario_path, rows, int(np.argmax(track_ids == "AV")) if "AV" in track_ids else -1, lanes)
