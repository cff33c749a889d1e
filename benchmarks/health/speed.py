"""Compare the CPU time of `Monitor.update` with that of YOLOX-Nano, on 720p images stamped at 30 Hz.

Usage: python -m benchmarks.health.speed DATA CALIBRATION.json     (a calibration from benchmarks.health.real_video)
"""

import sys
import time
from pathlib import Path

import cv2
import numpy as np

from sysuq_ros import Detector, Monitor, read
from sysuq_ros.monitor.calibration import Calibration

IMAGE_SIZE = (1280, 720)
FRAME_RATE_HZ = 30


def main(data_directory, calibration_path):
    """Alternate the detector and the monitor as the nodes do, so that the monitor runs with a cold CPU cache."""
    cv2.setNumThreads(1)
    calibration = Calibration.load(calibration_path)
    provenance = calibration.origin.model_copy(update={"resolution": IMAGE_SIZE})
    detector = Detector(data_directory / "models/yolox_nano_416x256.onnx", threads=1)
    monitor = Monitor(calibration.model_copy(update={"origin": provenance}))
    durations_s = []
    for index, frame in enumerate(read(data_directory / "footage/clean/highway_evening.mp4")):
        image = cv2.resize(frame.image, IMAGE_SIZE, interpolation=cv2.INTER_CUBIC)
        start = time.thread_time()
        detections = detector(image)
        detector_end = time.thread_time()
        monitor.update(detections, image, index / FRAME_RATE_HZ)
        durations_s.append((detector_end - start, time.thread_time() - detector_end))
    detector_ms, monitor_ms = 1000 * np.mean(durations_s[8:], axis=0)  # the first frames load the kernels
    print(f"Detector {detector_ms:.2f} ms, Monitor.update {monitor_ms:.3f} ms: ratio {monitor_ms / detector_ms:.3f}")
    print(f"The slowest tenth of the updates take {1000 * np.quantile(durations_s, 0.9, axis=0)[1]:.1f} ms or more")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
