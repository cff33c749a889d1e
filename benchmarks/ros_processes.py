"""Start ROS 2 on the loopback interface, and run nodes as child processes."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import rclpy

from sysuq_ros.nodes.main import NODE_TYPES
from sysuq_ros.ros.lifecycle import ManagedNode
from sysuq_ros.ros.process import ProcessContext
from sysuq_ros.ros.transport import configure_transport


def format_ros_arguments(parameters):
    return ["--ros-args", *(argument for name, value in parameters.items() for argument in ("-p", f"{name}:={value}"))]


def start_ros(**parameters):
    os.environ.update({"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_DOMAIN_ID": "101"})
    configure_transport()  # this process publishes the camera images
    rclpy.init(args=format_ros_arguments(parameters))


def start_local_node(name):
    """Return the lifecycle node `name`, active in this process. It takes the parameters of `start_ros`."""
    process = ProcessContext()
    node = ManagedNode(NODE_TYPES[name], process)
    node.trigger_configure()
    if node.configure_error:
        raise node.configure_error
    node.trigger_activate()
    return node


def stop_local_node(node):
    node.trigger_shutdown()
    node.destroy_node()


@contextmanager
def run_node(executable, parameters):
    command = [Path(sys.executable).with_name(executable), *format_ros_arguments(parameters)]
    with (
        tempfile.TemporaryDirectory() as ros_home,  # a monitor stores its alarm there
        subprocess.Popen(command, stderr=subprocess.DEVNULL, env=os.environ | {"ROS_HOME": ros_home}) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


def read_memory_mb(process, field):
    """Return a field of /proc/PID/status: VmRSS for the current memory, or VmHWM for the peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) >> 10
