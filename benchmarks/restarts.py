"""Kill monitor_node with SIGKILL again and again behind a live camera and detector, and time each recovery.

    python benchmarks/restarts.py [--count 200] [--fork] [--timeout 60]

A restart has recovered once the new process publishes `out_of_calibration` as false, which takes both images and
detections. With --fork, each monitor is forked from a process that has loaded its code but not started DDS, which
makes a restart several times cheaper. The exit status is 1 if a restart does not recover within --timeout seconds.
"""

import argparse
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image
from std_msgs.msg import Bool

import sysuq_ros
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.messages.detections import DetectionDecoder, encode_detections
from sysuq_ros.messages.images import LazyImage, encode_image
from sysuq_ros.nodes import main as node_main
from sysuq_ros.ros.transport import configure_transport

BAG = Path(__file__).parents[1] / "bags/gusts_clear"
FRAME_PERIOD_S = 1 / 6
NAMESPACE = f"/restarts_{os.getpid()}"
RECOVERY_EVENTS = ("shared-memory port: opening it again", "using a standby participant")
INPUT_TIMEOUT_S = 3  # so that late frames on a loaded machine do not restart the warm-up


class ForkServer:
    """A process that has loaded the monitor's modules and kernels, but not started DDS. It forks each monitor."""

    def __init__(self, arguments, log_path):
        context = multiprocessing.get_context("fork")
        self._connection, server_connection = context.Pipe()
        context.Process(target=self._serve, args=(server_connection, arguments, log_path), daemon=True).start()
        self._connection.recv()

    def start_monitor(self):
        self._connection.send("start")
        return self

    def kill(self):
        self._connection.send("kill")

    def wait(self):
        self._connection.recv()

    @staticmethod
    def _serve(connection, arguments, log_path):
        node_main.NODE_TYPES["monitor"].import_class()
        from sysuq_ros.ros.detection_ports import EXAMPLE_BOXES

        DetectionDecoder(read_ids=False).decode([encode_detections(0, "", EXAMPLE_BOXES)])
        detector, monitor = sysuq_ros.Detector(RUNWAY_MODEL, threads=1), sysuq_ros.Monitor.load(RUNWAY_CALIBRATION)
        for frame in islice(sysuq_ros.read(BAG), 15):
            frame.image.flags.writeable = False  # like the pixels of a message
            monitor.update(detector(frame.image), frame.image, frame.stamp)
        connection.send("ready")
        while connection.recv() == "start":
            if (pid := os.fork()) == 0:
                os.dup2(os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stderr.fileno())
                sys.argv = ["monitor_node", *arguments]
                node_main.monitor_node()
            connection.recv()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            connection.send("killed")


class Camera:
    """Publishes best-effort images, and records the monitor's flag."""

    def __init__(self):
        images = [LazyImage.from_pixels(frame.image) for frame in sysuq_ros.read(BAG)]
        self._images = cycle(images + images[-2:0:-1])  # forwards and then backwards, without a scene cut
        self._node = rclpy.create_node("camera", namespace=NAMESPACE)
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self._node)
        self._publisher = self._node.create_publisher(Image, "image", qos_profile_sensor_data)
        self._node.create_timer(FRAME_PERIOD_S, self._publish_image)
        self.flags = []
        self._node.create_subscription(Bool, "out_of_calibration", lambda flag: self.flags.append(flag.data), 100)

    def spin_until(self, condition, timeout_s):
        """Return whether `condition()` became true within `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        while not condition() and time.monotonic() < deadline:
            self._executor.spin_once(0.02)
        return bool(condition())

    def _publish_image(self):
        self._publisher.publish(encode_image(time.time_ns(), "camera", next(self._images)))


def format_arguments(**parameters):
    arguments = (argument for name, value in parameters.items() for argument in ("-p", f"{name}:={value}"))
    return ["--ros-args", "-r", f"__ns:={NAMESPACE}", *arguments]


def start_executable(name, arguments, log_path, environment):
    with log_path.open("w") as log_file:
        return subprocess.Popen([Path(sys.executable).with_name(name), *arguments], stderr=log_file, env=environment)


def restart_repeatedly(options, directory):
    """Print each restart's times, and return whether all recovered."""
    os.environ.update(ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST", ROS_HOME=str(directory))
    os.environ.setdefault("ROS_DOMAIN_ID", "101")
    node_environment = dict(os.environ)
    arguments = format_arguments(calibration=RUNWAY_CALIBRATION, timeout=INPUT_TIMEOUT_S)
    log_path = directory / "monitor.log"
    if options.fork:
        start_monitor = ForkServer(arguments, log_path).start_monitor
    else:
        start_monitor = partial(start_executable, "monitor_node", arguments, log_path, node_environment)
    configure_transport()
    rclpy.init(args=[])
    camera = Camera()
    detector_arguments = format_arguments(model=RUNWAY_MODEL, threads=1, timeout=INPUT_TIMEOUT_S)
    detector = start_executable("detector_node", detector_arguments, directory / "detector.log", node_environment)
    rng = random.Random(0)
    flag_times_s, recovery_times_s, event_counts = [], [], Counter()
    try:
        for restart_index in range(options.count + 1):  # 0 is the first start
            camera.flags.clear()
            started_at = time.monotonic()
            monitor = start_monitor()
            try:
                timeout_s = options.timeout if restart_index else 300  # the first start may compile
                camera.spin_until(lambda: True in camera.flags, timeout_s)
                flag_times_s.append(time.monotonic() - started_at)
                camera.flags.clear()  # of the killed process's last messages
                if not camera.spin_until(lambda: False in camera.flags, timeout_s):
                    print(f"restart {restart_index} did not recover:\n{log_path.read_text()}")
                    return False
                recovery_times_s.append(time.monotonic() - started_at)
                events = [event for event in RECOVERY_EVENTS if event in log_path.read_text()]
                event_counts.update(events)
                print(
                    f"{restart_index}: flag after {flag_times_s[-1]:.2f} s, healthy after {recovery_times_s[-1]:.2f} s",
                    *events,
                    flush=True,
                )
                camera.spin_until(lambda: False, rng.uniform(0, 0.5))
            finally:
                monitor.kill()
                monitor.wait()
            camera.spin_until(lambda: False, rng.uniform(0, options.max_delay))
    finally:
        detector.terminate()
        detector.wait()
        rclpy.shutdown()
    print(f"{options.count} of {options.count} restarts recovered")
    for event in RECOVERY_EVENTS:
        print(f"{event_counts[event]} logged '{event}'")
    for name, times_s in (("first flag", flag_times_s[1:]), ("healthy", recovery_times_s[1:])):
        print(f"{name}: median {statistics.median(times_s):.2f} s, maximum {max(times_s):.2f} s")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--fork", action="store_true")
    parser.add_argument("--timeout", type=float, default=60)
    parser.add_argument("--max-delay", type=float, default=1, help="longest pause before a restart, in seconds")
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(0 if restart_repeatedly(parser.parse_args(), Path(directory)) else 1)


if __name__ == "__main__":
    main()
