"""How much occupied time reads clear when dirt covers only the runway, on simulated landings.

Usage: python -m benchmarks.dirty_runway [LANDING_COUNT [FIRST_LANDING_INDEX]]

Each landing is flown clean, those with an incursion also with dirt over the runway, and every tenth with dirt over the
sky. The dirt is there from the first frame. The shipped detector and calibration and the Naive tracker decide the
advisory, with and without the health map. The clean landings also count the monitor's false alarms.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from sysuq_ros import Detector, Monitor, Tracker
from sysuq_ros.core.arrays import FloatArray, RgbImage
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.evaluation.advisory_results import AdvisoryScorer, MonitorFlags
from sysuq_ros.evaluation.settings import IncursionSettings
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.metrics.incursions import AdvisoryScore, summarize_advisory
from sysuq_ros.perturbations.lens import MUD_COLOUR
from sysuq_ros.recordings.recording import Recording
from sysuq_ros.recordings.synchronization import synchronize_source
from sysuq_ros.simulation.camera import IMAGE_HEIGHT_PX, IMAGE_WIDTH_PX
from sysuq_ros.simulation.landings import generate_training_landing
from sysuq_ros.simulation.recording import create_landing_source

FIRST_LANDING_INDEX = 5000  # nothing was trained, calibrated or tuned on these; 4000 to 4099 are for development
DIRT_MARGIN_PX = (8, 24)  # the range of the dirt's extent beyond the outline
DIRT_BLUR_PX = 4.0  # it is out of focus
SKY_HEIGHT_PX = 36  # the horizon is at about row 62
SKY_LANDING_STRIDE = 10
STEADY_START_S = 2.0  # the warm-ups of the monitor and the advisory have ended

Fault = Callable[[RgbImage, FloatArray], RgbImage]  # takes a frame and the runway's outline in it
CLEAN, RUNWAY_DIRT, SKY_DIRT = "Clean", "Dirt over the runway", "Dirt over the sky"


class LandingResult(NamedTuple):
    score: AdvisoryScore
    score_without_map: AdvisoryScore
    steady_unknown_fraction: float  # of the frames after the warm-up
    has_alarm: bool


def create_faults(landing_index: int) -> dict[str, Fault]:
    """Return the landing's conditions. The runway's dirt follows the outline, so that it covers little else."""
    rng = np.random.default_rng(landing_index)
    colour = rng.uniform(0.2, 1.8) * np.array(MUD_COLOUR)
    layer = np.full((IMAGE_HEIGHT_PX, IMAGE_WIDTH_PX, 3), colour, np.uint8)
    margin_px = int(rng.integers(*DIRT_MARGIN_PX))
    sky = np.array([(0, 0), (IMAGE_WIDTH_PX, 0), (IMAGE_WIDTH_PX, SKY_HEIGHT_PX), (0, SKY_HEIGHT_PX)])

    def cover_polygon(image: RgbImage, polygon: FloatArray, extent_px: int) -> RgbImage:
        mask, vertices = np.zeros(image.shape[:2], np.float32), [polygon.round().astype(np.int32)]
        cv2.polylines(cv2.fillPoly(mask, vertices, 1), vertices, True, 1, 2 * extent_px + 1)
        opacity = cv2.GaussianBlur(mask, (0, 0), DIRT_BLUR_PX)
        return cv2.blendLinear(layer, image, opacity, 1 - opacity)

    faults: dict[str, Fault] = {
        CLEAN: lambda image, _: image,
        RUNWAY_DIRT: lambda image, outline: cover_polygon(image, outline, margin_px),
    }
    if landing_index % SKY_LANDING_STRIDE == 0:
        faults[SKY_DIRT] = lambda image, _: cover_polygon(image, sky, 0)
    return faults


def score_images(recording: Recording, images: list[RgbImage], detector: Detector, monitor: Monitor) -> LandingResult:
    monitor.reset()
    outputs = list(map(detector, images))
    readings = list(map(monitor.update, outputs, images, recording.times_s.tolist()))
    boxes = Boxes.concatenate([output.as_boxes(detector.classes) for output in outputs], [1] * len(outputs))
    tracks = Tracker().replay(boxes, recording.times_s).get_confirmed_boxes()
    scorer = AdvisoryScorer(recording, IncursionSettings())
    run, run_without_map = (
        scorer.score(tracks, boxes, MonitorFlags.from_readings(readings, limit), keep_states=True)
        for limit in (monitor.limits.health_map, None)
    )
    is_unknown = np.repeat([item.state == "unknown" for item in run.states], [item.frames for item in run.states])
    unknown_fraction = float(is_unknown[recording.times_s >= STEADY_START_S].mean())
    has_alarm = any(reading.is_alarm for reading in readings)
    return LandingResult(run.score, run_without_map.score, unknown_fraction, has_alarm)


def main(landing_count: int = 100, first_index: int = FIRST_LANDING_INDEX) -> None:
    detector, monitor = Detector(RUNWAY_MODEL, threads=1, device="cpu"), Monitor.load(RUNWAY_CALIBRATION)
    results = defaultdict(list)
    for count, index in enumerate(range(first_index, first_index + landing_count), 1):
        source = create_landing_source(generate_training_landing(index))
        recording = replace(synchronize_source(source, True, True), images=None)
        frames = [
            (image.decode(), outline)
            for (_, image), outline in zip(source.images.read(), source.outlines.polygons, strict=True)
        ]
        for name, apply_fault in create_faults(index).items():
            if name == RUNWAY_DIRT and not summarize_advisory([results[CLEAN][-1].score], 0.95).incursions:
                continue
            results[name].append(score_images(recording, [apply_fault(*frame) for frame in frames], detector, monitor))
        if count % 5 == 0 or count == landing_count:
            print_results(results, count)


def print_results(results: dict[str, list[LandingResult]], landing_count: int) -> None:
    print(f"After {landing_count} landings")
    print("| | Landings | Incursions | Occupied, but clear | Without the map | Unknown | After the warm-up | Alarm |")
    for name, rows in results.items():
        *score_lists, unknown_fractions, alarm_flags = zip(*rows, strict=True)
        summary, without_map = (summarize_advisory(scores, 0.95) for scores in score_lists)
        values = (summary.hazard_share, without_map.hazard_share, summary.unknown_share, np.mean(unknown_fractions))
        cells = " | ".join(f"{value or 0:.1%}" for value in values)
        print(f"| {name} | {len(rows)} | {summary.incursions} | {cells} | {sum(alarm_flags)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
