"""Test the monitor on real video from other sources than its calibration's.

Usage: SYSUQ_DATA=... python -m benchmarks.health.real_video yolox|airborne CALIBRATION.json [CASE_COUNT]

It writes the calibration unless that file exists. docs/reference/development.md describes SYSUQ_DATA.
"""

import os
import sys
from collections import defaultdict
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks import airborne
from benchmarks.health.cases import LOCAL_FAULTS, FaultCase, Frame, FrameProcessor, iter_cases, iter_faults
from benchmarks.health.held_out_faults import HELD_OUT_FAULTS
from sysuq_ros import Detector, Monitor, calibrate
from sysuq_ros.monitor.clock import MAP_PERIOD_S
from sysuq_ros.monitor.health_samples import HARMFUL_RETENTION, HARMLESS_RETENTION
from sysuq_ros.recordings.reader import open_source

SEED = 12
CREEPING_CASE_STRIDE = 5  # among the harmful cases, since each takes four times the inference of the others
# Adjacent clips have the same source.
YOLOX_CALIBRATION_CLIPS = (
    *("city_a", "city_b", "drone_road", "drone_campus_empty", "drone_boat", "drone_person"),
    *("highway_a", "highway_b", "forest_empty", "kitti_avenue", "kitti_queue", "kitti_town"),
)
YOLOX_TEST_VIDEOS = (
    *(f"footage/clean/{name}.mp4" for name in ("camvid_street", "camvid_1hz", "highway_evening")),
    *("footage/labelled/MOT16-09", "footage/labelled/ETH-Sunnyday", "tracking/MOT15/PETS09-S2L1/vtest.avi"),
)


class Setup(NamedTuple):
    model_path: Path
    calibration_videos: list[Path]
    calibration_end_s: float
    sample_count: int  # under the default, to save time
    test_videos: list[Path]
    test_end_s: float
    adverse_videos: list[Path]


def create_yolox_setup() -> Setup:
    data_directory = Path(os.environ["SYSUQ_DATA"])
    return Setup(
        data_directory / "models/yolox_nano_416x256.onnx",
        [data_directory / f"footage/clean/{name}.mp4" for name in YOLOX_CALIBRATION_CLIPS],
        15,
        4400,
        [data_directory / path for path in YOLOX_TEST_VIDEOS],
        15,
        sorted(data_directory.glob("footage/adverse/*")),
    )


def create_airborne_setup() -> Setup:
    """Clips with adjacent numbers often come from one outing, so the first half of each class is for calibration.

    The detector was trained on every third clip, and none of those is used.
    """
    videos = [clip / f"{clip.name}.mp4" for clip in airborne.list_held_out_clips()]
    calibration_videos, test_videos = [], []
    for _, group in groupby(videos, lambda video: video.name.split("_")[0]):
        clips = list(group)
        calibration_videos += clips[: len(clips) // 2 : 2]
        test_videos += clips[len(clips) // 2 + 1 :: 2]
    return Setup(airborne.get_model_path(), calibration_videos, 3, 4000, test_videos, 3, [])


class Table:
    """Collects the values behind each row."""

    def __init__(self) -> None:
        self.flags = defaultdict(list)
        self.errors = []
        self.rankings = []
        self._harmful_count = 0

    def add_case(self, case: FaultCase, monitor: Monitor, video_name: str) -> None:
        readings = {"sudden": case.play_suddenly(monitor), "from the start": case.play_from_start(monitor)}
        healths = [np.mean([reading.health for reading in part[-4:]]) for part in readings.values()]
        self.errors.append(np.abs(np.subtract(healths, case.retention)))
        if case.fault.name in LOCAL_FAULTS:
            self.rankings += iter_map_rankings(case, readings["from the start"][::2])
        category = "Harmless" if case.retention > HARMLESS_RETENTION else None
        if case.retention < HARMFUL_RETENTION:
            category = "Harmful, held-out kinds" if case.fault.name in HELD_OUT_FAULTS else "Harmful, built-in kinds"
            self._harmful_count += 1
            if self._harmful_count % CREEPING_CASE_STRIDE == 0:
                readings["creeping"] = case.play_creeping(monitor)
        flags = {onset: any(reading.is_alarm for reading in part) for onset, part in readings.items()}
        for onset, is_flagged in flags.items() if category else ():
            self.flags[f"{category}, {onset}"].append(is_flagged)
        print(
            f"  {video_name}, {case.fault.name} {case.fault.strength:.2f}: retention {case.retention:.2f}, health "
            f"{healths[0]:.2f} and {healths[1]:.2f}, flagged {[onset for onset in flags if flags[onset]]}",
            file=sys.stderr,
        )

    def print_rows(self) -> None:
        for title, flags in sorted(self.flags.items()):
            print(f"{title}: {sum(flags)} of {len(flags)} flagged ({np.mean(flags):.0%})")
        sudden_error, start_error = np.mean(self.errors, axis=0)
        print(
            f"Mean error of health in {len(self.errors)} cases: {sudden_error:.3f} sudden, {start_error:.3f} from start"
        )
        if self.rankings:
            print(f"AUROC of the map: {np.mean(self.rankings):.3f} in {len(self.rankings)} frames", flush=True)


def iter_map_rankings(case: FaultCase, readings):
    """Yield, for each frame with lost and retained boxes, the fraction of such pairs that the map orders rightly."""
    offsets, corners, is_retained = case.boxes
    for reading, start, end in zip(readings, offsets[:-1], offsets[1:], strict=True):
        mask = is_retained[start:end]
        if reading.health_map is not None and mask.any() and not mask.all():
            pixels = cv2.resize(reading.health_map, reading.image_size, interpolation=cv2.INTER_NEAREST)
            boxes = corners[start:end].astype(int)
            means = np.array([pixels[top : bottom + 1, left : right + 1].mean() for left, top, right, bottom in boxes])
            yield (1 + np.sign(means[mask] - means[~mask, None]).mean()) / 2


def read_video(path: Path, end_s: float | None, size):
    """Return the stamps and the images, cropped and resized to the calibration's `size`."""
    stamps_s, images = [], []
    first_stamp_ns = (stream := open_source(path).images).get_stamps_ns()[0]
    for stamp_ns, lazy_image in stream.read():
        stamp_s = (stamp_ns - first_stamp_ns) / 1e9
        if end_s is not None and stamp_s >= end_s:
            break
        image = lazy_image.decode()
        height, width = image.shape[:2]
        margin = max(height - width * size[1] // size[0], 0) // 2
        stamps_s.append(stamp_s)
        images.append(cv2.resize(image[margin : height - margin], size, interpolation=cv2.INTER_AREA))
    return stamps_s, images


def get_case_stride(stamps_s) -> int:
    """Return the step between the frames of a case."""
    return int(np.ceil(MAP_PERIOD_S / np.median(np.diff(stamps_s))))


def replay_video(name, stamps_s, images, detector: Detector, monitor: Monitor) -> list[Frame]:
    """Print the alarms in an unperturbed video, and return the frames that cases may use."""
    monitor.restart()
    readings, case_frames = [], []
    stride = get_case_stride(stamps_s)
    for index, (stamp_s, image) in enumerate(zip(stamps_s, images, strict=True)):
        boxes = detector(image).as_boxes(detector.classes)
        if index % stride == 0:
            case_frames.append(Frame(boxes, image := monitor.summarise(image)))
        readings.append(monitor.update(boxes, image, stamp_s))
    readings = [reading for reading in readings if not reading.warming_up]
    alarms = [reading for reading in readings if reading.is_alarm]
    cause = f", from frame {alarms[0].frame}: {alarms[0].cause}" if alarms else ""
    healths = [reading.health for reading in readings if reading.health]
    print(
        f"{name}: {len(alarms)} of {len(readings)} frames flagged{cause}; lowest health {min(healths, default=0):.2f}"
    )
    return case_frames


def main(setup_name, calibration_path, case_count=300):
    setup = {"yolox": create_yolox_setup, "airborne": create_airborne_setup}[setup_name]()
    if not Path(calibration_path).exists():
        options = {"model": setup.model_path, "end": setup.calibration_end_s, "spoilt_frames": setup.sample_count}
        calibrate(setup.calibration_videos, **options).save(calibration_path)
    detector, monitor = Detector(setup.model_path, threads=1), Monitor.load(calibration_path)
    size = monitor.calibration.origin.resolution
    for path in setup.adverse_videos:
        replay_video(path.stem, *read_video(path, None, size), detector, monitor)

    rng = np.random.default_rng(SEED)
    processor, faults, table = FrameProcessor(detector, monitor), iter_faults(rng), Table()
    for index, path in enumerate(setup.test_videos):
        stamps_s, images = read_video(path, None if path.stem.endswith("1hz") else setup.test_end_s, size)
        case_frames = replay_video(path.stem, stamps_s, images, detector, monitor)
        if path.stem.endswith("1hz"):  # too slow a camera to pass for 10 Hz
            continue
        images = images[:: get_case_stride(stamps_s)]
        remaining_count = sum(not video.stem.endswith("1hz") for video in setup.test_videos[index:])
        video_case_count = (int(case_count) - len(table.errors)) // remaining_count
        for case in iter_cases(processor, images, case_frames, islice(faults, video_case_count), rng):
            table.add_case(case, monitor, path.stem)
    table.print_rows()


if __name__ == "__main__":
    main(*sys.argv[1:])
