"""Run the simulated landing through real ROS 2 nodes, add dirt and then noise, and save the dashboard as a video.

Usage: python scripts/live.py VIDEO.mp4     (`make live` sets up the environment)
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2

from sysuq_ros.core.files import stage_output
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL, RUNWAY_TUNED
from sysuq_ros.messages.images import decode_image

DURATION_S = 42
FRAME_RATE_HZ = 10  # of the dashboard
# The perturbation type and amount from each time onward.
FAULT_BY_TIME_S = {7: ("dirt", 0.2), 15: ("dirt", 0.0), 27: ("gaussian_noise", 0.08), 31: ("gaussian_noise", 0.0)}
PARAMETERS = {
    "stages": "simulator,injector,detector,tracker,monitor,dashboard",
    "model": RUNWAY_MODEL,
    "calibration": RUNWAY_CALIBRATION,
    "fitted": RUNWAY_TUNED,
    "history": 150,
}


def record_video(path: Path, pipeline: subprocess.Popen) -> None:
    import rclpy
    from rcl_interfaces.srv import SetParametersAtomically
    from rclpy.parameter import Parameter
    from sensor_msgs.msg import Image

    rclpy.init()
    node = rclpy.create_node("video_writer")
    messages = []
    node.create_subscription(Image, "dashboard/image", messages.append, 10, raw=True)
    injector_client = node.create_client(SetParametersAtomically, "injector/set_parameters_atomically")
    video = None
    frame_count = 0
    while frame_count < DURATION_S * FRAME_RATE_HZ:
        if pipeline.poll() is not None:
            sys.exit("The pipeline process exited; see its error above.")
        rclpy.spin_once(node, timeout_sec=0.1)
        while messages:
            image = cv2.cvtColor(decode_image(messages.pop(0))[1].decode(), cv2.COLOR_RGB2BGR)
            video = video or cv2.VideoWriter(
                str(path), cv2.VideoWriter.fourcc(*"mp4v"), FRAME_RATE_HZ, image.shape[1::-1]
            )
            video.write(image)
            frame_count += 1
            if fault := FAULT_BY_TIME_S.get(frame_count / FRAME_RATE_HZ):
                print(time.strftime("%X"), *fault)
                parameters = [Parameter("kind", value=fault[0]), Parameter("amount", value=fault[1])]
                injector_client.call_async(
                    SetParametersAtomically.Request(
                        parameters=[parameter.to_parameter_msg() for parameter in parameters]
                    )
                )
    video.release()


if __name__ == "__main__":
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    os.environ.setdefault("ROS_DOMAIN_ID", "77")
    arguments = [argument for name, value in PARAMETERS.items() for argument in ("-p", f"{name}:={value}")]
    command = [Path(sys.executable).with_name("pipeline"), "--ros-args", *arguments]
    # The monitor stores its alarm under ROS_HOME. The injected one must reach neither a later run nor a real monitor.
    with (
        tempfile.TemporaryDirectory() as ros_home,
        subprocess.Popen(command, env=os.environ | {"ROS_HOME": ros_home}) as process,
    ):
        try:
            with stage_output(Path(sys.argv[1]), overwrite=True) as staging_path:
                record_video(staging_path, process)
        finally:
            process.terminate()
    print(f"Wrote {sys.argv[1]}")
