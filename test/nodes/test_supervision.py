"""What the launch files rely on in a running process. `launch` itself has no wheel, so it is not run here."""

import numpy as np
from sensor_msgs.msg import Image
from support import bags
from vision_msgs.msg import Detection2DArray

from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.messages.cdr import CdrReader
from sysuq_ros.ros.supervision import DRAIN_SIGNAL


def read_stamp_ns(data):
    return CdrReader(data).read_header()[0]


def test_drained_pipeline_completes_every_frame_before_exit(graph):
    tracks, camera = graph.collect("tracks", Detection2DArray, raw=True), graph.create_publisher("image", Image)
    process = graph.start("pipeline", model=RUNWAY_MODEL, calibration=RUNWAY_CALIBRATION, threads=1, lossless=True)
    graph.wait_until_active("tracker")
    stamps_ns, pixels = iter(bags.make_stamps_ns(9000)), np.full((288, 512, 3), 90, np.uint8)
    graph.wait_until(lambda: tracks, lambda: camera.publish(bags.serialize_image(next(stamps_ns), pixels)))
    for _ in range(100):  # more than the detector's queue holds
        last_image = bags.serialize_image(next(stamps_ns), pixels)
        camera.publish(last_image)
    assert camera.wait_for_all_acked()
    process.send_signal(DRAIN_SIGNAL)
    graph.wait_until(lambda: process.poll() is not None and read_stamp_ns(tracks[-1]) == read_stamp_ns(last_image))
    assert process.returncode == 0
    assert f" handled and 0 refused on /{graph.namespace}/image\n" in process.read_output()


def test_drained_pipeline_without_frames_fails(graph):
    process = graph.start("pipeline", stages="injector", timeout=0.05)
    graph.wait_until_active("injector")
    process.send_signal(DRAIN_SIGNAL)
    assert process.wait(90) == 2
    last_line = process.read_output().splitlines()[-1]
    assert last_line.startswith("error: no frame")
    assert f"/{graph.namespace}/image_raw" in last_line
