"""Measure how the CPU time of finding groups grows, on simulated videos and stills that are all independent.

Usage: python -m benchmarks.grouping
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.grouping.content import DatasetContent
from sysuq_ros.datasets.grouping.groups import find_groups
from sysuq_ros.datasets.settings import DatasetSettings

sys.path.append(str(Path(__file__).parents[1] / "test"))
from support.drives import IMAGE_SIZE, render_pan, render_texture, simulate_drive, write_stills

FRAME_COUNT = 60
RECORDING_COUNTS = (125, 500)
STILL_COUNTS = (5000, 20_000)


def measure_grouping(name, paths):
    dataset = Dataset.open(DatasetSettings(recordings=paths, cache={"max_gb": 0}), require_images=True)
    content = DatasetContent(dataset)
    start_s = time.process_time()
    image_count = sum(len(images.samples) for images in content.images)
    read_s = time.process_time()
    groups = find_groups(content).groups
    print(
        f"{name}: {read_s - start_s:.1f} s to read {image_count:,} images, "
        f"{time.process_time() - read_s:.2f} s to link them; "
        f"{len(groups)} groups, with the reasons {sorted({group.reason for group in groups})}",
        flush=True,
    )


def main():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        paths = [
            replace(simulate_drive(rng, FRAME_COUNT), images=render_pan(rng, FRAME_COUNT)).write(
                Path(directory, str(index))
            )
            for index in range(max(RECORDING_COUNTS))
        ]
        for count in RECORDING_COUNTS:
            measure_grouping(f"{count} recordings", paths[:count])
        for count in STILL_COUNTS:
            stills = {f"{index:05d}": render_texture(rng, *IMAGE_SIZE) for index in range(count)}
            measure_grouping(f"{count:,} stills", [write_stills(Path(directory, f"stills{count}"), stills, ".jpg")])


if __name__ == "__main__":
    main()
