"""Generate the inputs of `benchmarks.commands`.

Usage: python -m benchmarks.large_inputs OUTPUT_DIRECTORY
"""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from sysuq_ros import softmax
from sysuq_ros.inference.settings import RUNWAY_MODEL
from sysuq_ros.messages.definitions import IMAGE
from sysuq_ros.messages.images import LazyImage, encode_image
from sysuq_ros.recordings.bag_writer import OutputTopic, encode_box_topic, write_bag
from sysuq_ros.simulation.camera import IMAGE_WIDTH_PX
from sysuq_ros.simulation.landings import LANDINGS
from sysuq_ros.simulation.recording import create_landing_source

FRAME_RATE_HZ = 30
HOUR_FRAME_COUNT = 3600 * FRAME_RATE_HZ
LIFETIME_FRAME_COUNT = 300  # of an object
rng = np.random.default_rng(0)


def write_pedestrian_sequence(directory, frame_count, object_count):
    """Write a MOTChallenge sequence with 90% recall and one false positive per ten objects."""
    frame_indices, slots = np.divmod(np.arange(frame_count * object_count), object_count)
    generations, ages = np.divmod(frame_indices + slots * LIFETIME_FRAME_COUNT // object_count, LIFETIME_FRAME_COUNT)
    object_ids = generations * object_count + slots
    side_px = 250 * object_count**0.5
    origins = rng.uniform(0, side_px, (object_ids.max() + 1, 2))
    velocities = rng.normal(0, 1.5, (object_ids.max() + 1, 2))
    positions = origins[object_ids] + ages[:, None] * velocities[object_ids]
    sizes = np.tile([40, 100], (len(ages), 1))
    truth = np.column_stack((frame_indices + 1, object_ids + 1, positions, sizes, np.ones((len(ages), 3))))

    true_positives = truth[rng.random(len(truth)) < 0.9, :7]
    true_positives[:, 6] = rng.beta(8, 1, len(true_positives))
    # Each false positive lasts three frames.
    onset_mask = (frame_indices % 3 == 0) & (rng.random(len(truth)) < 0.1) & (frame_indices < frame_count - 2)
    false_positives = truth[onset_mask, :7]
    false_positives[:, 2:4] = rng.uniform(0, side_px, (len(false_positives), 2))
    false_positives = np.vstack([false_positives + np.eye(7)[0] * frame_offset for frame_offset in range(3)])
    false_positives[:, 6] = rng.beta(2, 3, len(false_positives))
    detections = np.vstack((true_positives, false_positives))
    detections[:, 2:6] += rng.normal(0, 1, (len(detections), 4))
    for name, rows in (("gt", truth), ("det", detections[np.argsort(detections[:, 0], kind="stable")])):
        (directory / name).mkdir(parents=True)
        np.savetxt(directory / name / f"{name}.txt", rows.round(2), "%.10g", ",")
    (directory / "seqinfo.ini").write_text(f"[Sequence]\nframeRate={FRAME_RATE_HZ}\nseqLength={frame_count}\n")


def write_camera_bag(path):
    """Write a simulated landing with raw images that are 1920 pixels wide."""
    source = create_landing_source(LANDINGS["noon_truck_crossing"])
    scale = 1920 / IMAGE_WIDTH_PX

    def iter_messages():
        for stamp_ns, image in source.images.read():
            resized = cv2.resize(image.decode(), None, fx=scale, fy=scale)
            yield stamp_ns, encode_image(stamp_ns, "camera", LazyImage.from_pixels(resized))

    truth = replace(source.truth, boxes=replace(source.truth.boxes, corners=source.truth.boxes.corners * scale))
    write_bag(path, {"/image": OutputTopic(IMAGE, iter_messages()), "/ground_truth": encode_box_topic(truth)})


def write_score_table(path, row_count):
    labels = rng.integers(10, size=row_count)
    table = np.column_stack((softmax(4 * np.eye(10)[labels] + rng.normal(size=(row_count, 10))), labels))
    np.savetxt(path, table, "%.6g", ",", header=",".join([*"abcdefghij", "label"]), comments="")


def write_cost_table(path, row_count):
    levels = np.minimum(rng.exponential(0.15, row_count), 0.6)
    table = np.column_stack((np.abs(rng.normal(0, 0.1 + levels)), levels, np.arange(row_count) // 10))
    np.savetxt(path, table, "%.6g", ",", header="cost,l,group", comments="")


def main(directory):
    (directory / "bags").symlink_to(Path(__file__).parents[1] / "bags")
    (directory / "runway.onnx").symlink_to(RUNWAY_MODEL)
    write_pedestrian_sequence(directory / "minute", 60 * FRAME_RATE_HZ, 10)
    write_pedestrian_sequence(directory / "hour", HOUR_FRAME_COUNT, 10)
    write_pedestrian_sequence(directory / "crowd", 300, 1000)
    for index in range(10):
        write_pedestrian_sequence(directory / f"hours/{index}", HOUR_FRAME_COUNT, 10)
    for name in ("minute", "hour"):
        shutil.copytree(directory / name, directory / f"{name}_unlabelled", ignore=shutil.ignore_patterns("gt"))
    write_camera_bag(directory / "camera")
    for prefix, score_row_count, cost_row_count in (("few_", 2000, 2000), ("", HOUR_FRAME_COUNT, 1_000_000)):
        write_score_table(directory / f"{prefix}scores.csv", score_row_count)
        write_cost_table(directory / f"{prefix}costs.csv", cost_row_count)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
