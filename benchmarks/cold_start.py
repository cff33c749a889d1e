"""Time the first `evaluate`, and the first flag of the pipeline, on an empty kernel cache and then on the filled one.

Usage: python benchmarks/cold_start.py evaluate
       python benchmarks/cold_start.py pipeline     (with ROS 2)

It measures the release that `python -m sysuq_ros` finds, so PYTHONPATH can select another one.
"""

import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

BAGS = sorted((Path(__file__).resolve().parents[1] / "bags").glob("*/"))
FRAME_PERIOD_S = 0.1
IMAGE_WIDTH, IMAGE_HEIGHT = 480, 288


def time_evaluation(directory, environment):
    start = time.perf_counter()
    command = [sys.executable, "-m", "sysuq_ros", "evaluate", *BAGS, "-o", "out", "--overwrite"]
    subprocess.run(command, cwd=directory, env=environment, capture_output=True, check=True)
    return time.perf_counter() - start


def time_first_flag(directory, environment):
    """Return the seconds from the start of detector, tracker and monitor until `out_of_calibration` is first false."""
    import rclpy
    from sensor_msgs.msg import Image
    from std_msgs.msg import Bool

    from sysuq_ros import read

    models = Path(find_spec("sysuq_ros").origin).with_name("models")
    frames = iter([frame.image.tobytes() for frame in read(BAGS[0])] * 100)
    rclpy.init()
    node = rclpy.create_node("camera")
    publisher = node.create_publisher(Image, "image", 1)
    flags = []
    node.create_subscription(Bool, "out_of_calibration", lambda message: flags.append(message.data), 1)

    def publish_image():
        image = Image(height=IMAGE_HEIGHT, width=IMAGE_WIDTH, step=3 * IMAGE_WIDTH, encoding="rgb8")
        image.header.stamp = node.get_clock().now().to_msg()
        image.data.frombytes(next(frames))
        publisher.publish(image)

    node.create_timer(FRAME_PERIOD_S, publish_image)
    command = [sys.executable, "-c", "from sysuq_ros.nodes.main import pipeline; pipeline()", "--ros-args"]
    command += ["-p", f"model:={models}/runway.onnx", "-p", f"calibration:={models}/runway_calibration.json"]
    start = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as ros_home,  # a monitor stores its alarm there
        subprocess.Popen(
            command, cwd=directory, env=environment | {"ROS_HOME": ros_home}, stderr=subprocess.DEVNULL
        ) as process,
    ):
        try:
            while all(flags):
                assert process.poll() is None, "the pipeline exited"
                rclpy.spin_once(node, timeout_sec=FRAME_PERIOD_S)
            return time.perf_counter() - start
        finally:
            process.terminate()
            rclpy.shutdown()


def main(name):
    measure = {"evaluate": time_evaluation, "pipeline": time_first_flag}[name]
    with tempfile.TemporaryDirectory() as directory:
        os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
        environment = os.environ | {"NUMBA_CACHE_DIR": directory, "SYSUQ_CACHE": directory}
        first_s, second_s = (measure(directory, environment) for _ in range(2))
    print(f"{name}: {first_s:.1f} s on an empty cache, then {second_s:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
