"""The small workloads of `sysuq compile`.

numba compiles a kernel for the argument types of each call. Running the commands and the nodes' classes on simulated
input reaches those types without a second list of signatures to maintain.
"""

import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.boxes import IGNORE_REGION_CLASS, Boxes
from sysuq_ros.core.csv_writer import NumberColumn, TextColumn, write_csv_arrays
from sysuq_ros.core.model_pipeline import Preprocessing
from sysuq_ros.core.nms import MAX_PAIRWISE_BOX_COUNT, find_merged_duplicates
from sysuq_ros.core.serialization import write_csv
from sysuq_ros.core.temporary_directories import create_temporary_directory
from sysuq_ros.inference.detector import Detector
from sysuq_ros.inference.preprocessing import compute_geometry, make_tensor
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL, RUNWAY_TUNED
from sysuq_ros.messages.detections import DetectionDecoder, encode_detections
from sysuq_ros.metrics.average_precision import CocoMatches, DetectionRanking
from sysuq_ros.metrics.matching import compute_region_overlap, match_detections
from sysuq_ros.metrics.mot import count_mot_events
from sysuq_ros.monitor.health_features import (
    FEATURE_VECTOR_LENGTH,
    GLOBAL_FEATURE_COUNT,
    compute_relative_features,
    rank_deltas,
)
from sysuq_ros.monitor.monitor import Monitor
from sysuq_ros.perturbations.perturbation import Perturbation
from sysuq_ros.simulation.landings import LANDINGS
from sysuq_ros.simulation.world import World
from sysuq_ros.tracking.advisory import AdvisorySettings, AdvisoryStateMachine, compute_advisory_codes
from sysuq_ros.tracking.outlines import FrameOutlines
from sysuq_ros.tracking.tracker import Tracker

LANDING_NAMES = ("noon_truck_crossing", "morning_jet_crossing")
MODEL = "--model {model} --device cpu"
LANDING = "{directory}/bags/" + LANDING_NAMES[0]
LANDINGS_ARGUMENTS = " ".join("{directory}/bags/" + name for name in LANDING_NAMES)
COMMAND_LINES = (
    "simulate {directory}/bags --every 4 " + " ".join(f"--landing {name}" for name in LANDING_NAMES),
    f"evaluate {LANDINGS_ARGUMENTS} {MODEL} --fitted {{tuned}} --calibration {{calibration}} --no-sweep",
    f"track {LANDING} {MODEL} --fitted {{tuned}}",
    "evaluate {directory}/sequence",
    "evaluate {directory}/sequence --labels {directory}/rotated.xml",
    "compare {directory}/sequence --detections det/det.txt --detections det/det.txt",
    "tune {directory}/sequence --trials 40 --tracker naive",
    f"calibrate {LANDINGS_ARGUMENTS} {MODEL} --channels scores,image",
    "calibrate {directory}/scores.csv --clean-stream {directory}/scores.csv",
    "evaluate {directory}/driving.yaml",
)
SEQUENCE_FRAME_COUNT = 60
SCORE_ROW_COUNT = 400
DRIVING_STUDY = """
system: driving
generated: 1
iterations: 1
any_ego: false
device: cpu
search: {evaluations: 3, initial: 3, grid: [5, 5]}
"""
ROTATED_LABELS = """<annotations>
<meta><task><size>{frame_count}</size></task></meta><track id="0" label="pedestrian">{boxes}</track>
</annotations>"""
ROTATED_BOX = '<box frame="{frame}" xtl="{left}" ytl="50" xbr="{right}" ybr="130" rotation="5" outside="0"/>'


@contextmanager
def prepare_command_lines() -> Iterator[list[list[str]]]:
    """Write the commands' inputs, and yield each command's arguments. The user's cache of results is not used."""
    with create_temporary_directory() as name, _redirect_result_cache(f"{name}/cache"):
        directory = Path(name)
        _write_sequence(directory)
        _write_scores(directory / "scores.csv")
        (directory / "driving.yaml").write_text(DRIVING_STUDY)
        paths = {"directory": name, "model": RUNWAY_MODEL, "tuned": RUNWAY_TUNED, "calibration": RUNWAY_CALIBRATION}
        command_lines = [[word.format(**paths) for word in shlex.split(line)] for line in COMMAND_LINES]
        for index, arguments in enumerate(command_lines[1:]):
            suffix = ".json" if arguments[0] in ("tune", "calibrate") else ""
            arguments += ["--out", f"{name}/output{index}{suffix}"]
        yield command_lines


@contextmanager
def _redirect_result_cache(directory: str) -> Iterator[None]:
    previous_directory = os.environ.get("SYSUQ_CACHE", "")  # empty selects the default
    os.environ["SYSUQ_CACHE"] = directory
    try:
        yield
    finally:
        os.environ["SYSUQ_CACHE"] = previous_directory


def _write_sequence(directory: Path) -> None:
    """Write a MOT sequence with walking pedestrians and false detections, and rotated labels of the first one."""
    rng = np.random.default_rng(0)
    truth, detections = [], []
    for frame_number in range(1, SEQUENCE_FRAME_COUNT + 1):
        for track_id in range(8):
            box = (100 * track_id + frame_number, 50, 40, 80)
            truth.append((frame_number, track_id, *box, 1, 1, 1))
            detections.append((frame_number, -1, *(box + rng.normal(0, 1, 4)), rng.uniform(0.5, 1)))
        detections.append((frame_number, -1, rng.uniform(0, 800), 300, 40, 80, rng.uniform(0.2, 0.7)))
    for name, rows in (("gt", truth), ("det", detections)):
        (directory / "sequence" / name).mkdir(parents=True)
        np.savetxt(directory / "sequence" / name / f"{name}.txt", rows, "%g", ",")
    (directory / "sequence/seqinfo.ini").write_text(f"[Sequence]\nframeRate=10\nseqLength={SEQUENCE_FRAME_COUNT}\n")
    boxes = (ROTATED_BOX.format(frame=index, left=index + 1, right=index + 41) for index in range(SEQUENCE_FRAME_COUNT))
    (directory / "rotated.xml").write_text(
        ROTATED_LABELS.format(frame_count=SEQUENCE_FRAME_COUNT, boxes="".join(boxes))
    )


def _write_scores(path: Path) -> None:
    probabilities = np.random.default_rng(0).dirichlet(np.ones(3), SCORE_ROW_COUNT)
    write_csv(path, {"label": probabilities.argmax(axis=1), **dict(zip("abc", probabilities.T, strict=True))})


def _iter_images() -> Iterator[RgbImage]:
    """Yield a decoded image, and a message's read-only pixels."""
    for is_writeable in (True, False):
        image = np.zeros((288, 480, 3), np.uint8)
        image.flags.writeable = is_writeable
        yield image


def _run_monitor() -> None:
    monitor = Monitor.load(RUNWAY_CALIBRATION)
    detector = Detector(RUNWAY_MODEL, device="cpu")
    for time_s, image in enumerate(_iter_images()):
        monitor.update(detector(image), image, time_s)


def _run_image_sources() -> None:
    """Run the simulator and the injector."""
    World(LANDINGS[LANDING_NAMES[0]]).render_image(0)
    for image in _iter_images():
        Perturbation("gaussian_noise", 0.1)(image)


def _run_scoring() -> None:
    """Run the kernels that `evaluate` needs after the tracker's, in about its order."""
    boxes = Boxes.from_columns([0], [0, 0, 1, 1], id=0)
    is_labelled, first_index = np.ones(1, bool), np.zeros(1, np.int64)
    match_detections(boxes, boxes, is_labelled, 0.5)
    DetectionRanking([CocoMatches.from_boxes(boxes, boxes, is_labelled, None)]).compute_curves()
    outlines = FrameOutlines([np.array([[0.0, 0], [1, 0], [0, 1]])], first_index)
    outlines.get_contact_mask(boxes, 0.0)
    compute_advisory_codes(AdvisorySettings(), 1.0, first_index, outlines, boxes, boxes, ~is_labelled)
    count_mot_events(boxes, boxes, is_labelled)
    write_csv_arrays(Path(os.devnull), ("a", "b"), [(TextColumn(("",), first_index), NumberColumn(boxes.score, 1))])


def _run_codecs() -> None:
    boxes = Boxes.from_columns([0], [0, 0, 1, 1])
    DetectionDecoder().decode([encode_detections(0, "", boxes)])
    DetectionDecoder(yolo=True).decode([encode_detections(0, "", boxes[:0])])


def _run_tracker() -> None:
    """Run the tracker node's classes, which compile as they are constructed."""
    boxes = Boxes.from_columns([0], [0, 0, 1, 1])
    Tracker(fitted=RUNWAY_TUNED).update(boxes.corners, boxes.score, 1.0, boxes.label)
    AdvisoryStateMachine(AdvisorySettings())


def _run_health_training() -> None:
    """Run the signatures that only the training of health has. Even the smallest training takes most of a minute."""
    vector, scales = np.ones(FEATURE_VECTOR_LENGTH, np.float32), np.ones(GLOBAL_FEATURE_COUNT, np.float32)
    float64_vector: Any = vector.astype(np.float64)
    deltas = rank_deltas(vector, vector, float64_vector[:GLOBAL_FEATURE_COUNT])
    compute_relative_features(vector, float64_vector, deltas, 0.0, scales)


def _run_optional_features() -> None:
    """Run what the command lines do not reach: merged classes, ignore regions and resizing in floating point."""
    for box_count in (2, MAX_PAIRWISE_BOX_COUNT + 1):
        boxes = Boxes.from_columns([0] * box_count, [[0, 0, 1, 1]] * box_count)
        find_merged_duplicates(boxes, np.arange(box_count), 0.5)
    compute_region_overlap(boxes, Boxes.from_columns([0], [0, 0, 1, 1], [1], [0], [0], [IGNORE_REGION_CLASS]), 1)
    preprocessing = Preprocessing(input_size=(2, 2), float_resize=True)
    image = np.zeros((4, 4, 3), np.uint8)
    make_tensor(preprocessing, image, compute_geometry(preprocessing, image))


PYTHON_WORKLOADS: dict[str, Callable[[], None]] = {
    "monitor": _run_monitor,
    "scoring": _run_scoring,
    "codecs": _run_codecs,
    "tracker": _run_tracker,
    "image_sources": _run_image_sources,
    "health_training": _run_health_training,
    "optional_features": _run_optional_features,
}


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # the parent writes nothing, and its exit closes the pipe
    os._exit(0)


if __name__ == "__main__":  # the worker of `request_background_compilation`
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for workload_name in sys.argv[1:]:
        PYTHON_WORKLOADS[workload_name]()
