"""Convert a simulated landing to a recording source or a bag."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sysuq_ros.core.boxes import Boxes
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.messages.images import LazyImage
from sysuq_ros.recordings.bag_writer import encode_source_topics, write_bag
from sysuq_ros.recordings.source import BoxStream, ImageStream, Source
from sysuq_ros.simulation.landings import FRAME_COUNT, FRAME_RATE_HZ, Landing
from sysuq_ros.simulation.world import World, render_jpeg
from sysuq_ros.tracking.outlines import Outlines


def create_landing_source(landing: Landing, frame_indices: range = range(FRAME_COUNT)) -> Source:
    """Return the images, ground truth and runway outlines of `frame_indices`. Images are rendered when read."""
    world = World(landing)
    stamps_ns = (np.array(frame_indices) + 1) * NS_PER_SECOND // FRAME_RATE_HZ

    def iter_images() -> Iterator[tuple[int, LazyImage]]:
        for frame_index, stamp_ns in zip(frame_indices, stamps_ns.tolist(), strict=True):
            yield stamp_ns, render_jpeg(world, frame_index)

    truth = Boxes.concatenate(list(map(world.get_ground_truth, frame_indices)), [1] * len(frame_indices))
    return Source(
        landing.name,
        Path(landing.name),
        files=[],
        images=ImageStream(lambda: stamps_ns, iter_images, [], "the simulator"),
        truth=BoxStream(stamps_ns, truth, "/ground_truth"),
        outlines=Outlines(stamps_ns, list(map(world.get_runway_outline, frame_indices))),
    )


def write_landing(landing: Landing, output_directory: Path, frame_stride: int = 1) -> Path:
    """Write `landing` as a bag of its name in `output_directory`, and return the bag's path."""
    bag_path = output_directory / landing.name
    write_bag(bag_path, encode_source_topics(create_landing_source(landing, range(0, FRAME_COUNT, frame_stride))))
    return bag_path
