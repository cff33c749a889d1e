"""Regenerate the sample bags: segments of three simulated landings, with the shipped detector's detections.

Usage: python scripts/make_sample_bags.py NEW_DIRECTORY
"""

import sys
from dataclasses import replace
from pathlib import Path

from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.files import stage_output
from sysuq_ros.inference.model import load_detector
from sysuq_ros.inference.settings import RUNWAY_MODEL, DetectorSettings
from sysuq_ros.recordings.bag_writer import encode_source_topics, write_bag
from sysuq_ros.recordings.source import BoxStream
from sysuq_ros.simulation.landings import LANDINGS
from sysuq_ros.simulation.recording import create_landing_source

FRAME_RANGES = {"noon_truck_crossing": range(30, 84), "haze_jet_stopped": range(36, 90), "gusts_clear": range(20, 74)}


def main(output_directory: Path) -> None:
    detector = load_detector(DetectorSettings(model=RUNWAY_MODEL, device="cpu"))
    with stage_output(output_directory, is_directory=True) as staging_directory:
        for name, frame_indices in FRAME_RANGES.items():
            source = create_landing_source(LANDINGS[name], frame_indices)
            assert source.images
            frames = [detector(image.decode()).as_boxes(detector.classes) for _, image in source.images.read()]
            boxes = Boxes.concatenate(frames, [1] * len(frames))
            detections = BoxStream(source.images.get_stamps_ns(), boxes, "/detections")
            write_bag(staging_directory / name, encode_source_topics(replace(source, detections=detections)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
