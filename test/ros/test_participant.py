import os
import time
from pathlib import Path

import numpy as np
from sensor_msgs.msg import Image
from support import bags

from sysuq_ros.ros.diagnostics import OK, STALE

# Does what a publisher does in the race: removes the first participant's ports as soon as they exist.
REMOVE_PORTS = """
import os, re, rclpy
original_create_node = rclpy.create_node
def create_node(*arguments, **options):
    rclpy.create_node = original_create_node
    node = original_create_node(*arguments, **options)
    for entry in os.scandir("/proc/self/fd"):
        if match := re.fullmatch(r"(/dev/shm/fast\\w+_port\\d+)_el", os.readlink(entry.path)):
            os.unlink(match[1])
    return node
rclpy.create_node = create_node
"""
# Loses every message of the main participant, for a cause that the check at the start cannot see.
DROP_MESSAGES = """
from rclpy.lifecycle import LifecycleNode
from rclpy.node import Node
def create_subscription(node, message_type, topic, callback, *arguments, **options):
    return Node.create_subscription(node, message_type, topic, lambda _: None, *arguments, **options)
LifecycleNode.create_subscription = create_subscription
"""


def start_injector(graph, directory, monkeypatch, startup_code):
    """Start injector_node after `startup_code`. Return its process, and a function that sends an image."""
    (directory / "sitecustomize.py").write_text(startup_code)
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    process = graph.start("injector_node")
    camera = graph.create_publisher("image_raw", Image)
    return process, lambda: camera.publish(bags.serialize_image(time.time_ns(), np.zeros((2, 2, 3), np.uint8)))


def get_standby_nodes(graph, process):
    return [name for name in graph.node.get_node_names() if name == f"_sysuq_standby_{process.pid}"]


def test_node_reopens_removed_shared_memory_port(graph, tmp_path, monkeypatch):
    process, send_image = start_injector(graph, tmp_path, monkeypatch, REMOVE_PORTS)
    values = graph.wait_for_status("injector: image_raw", OK, action=send_image)
    assert "standby participant" not in values
    if any(Path("/dev/shm").glob("fast*_port*")):  # only Fast DDS has such ports
        assert "opening it again" in process.read_output()


def test_standby_participant_bypasses_dead_link(graph, tmp_path, monkeypatch):
    _, send_image = start_injector(graph, tmp_path, monkeypatch, DROP_MESSAGES)
    images = graph.collect("image", Image, raw=True)
    graph.wait_until(lambda: len(images) > 5, send_image)
    assert graph.wait_for_status("injector: image_raw", OK, action=send_image)["standby participant"] == "in use"


def test_silent_camera_causes_no_failover(graph, tmp_path, monkeypatch):
    process, send_image = start_injector(graph, tmp_path, monkeypatch, "")
    graph.wait_until(lambda: get_standby_nodes(graph, process))
    graph.wait_for_status("injector: image_raw", STALE)
    graph.wait_for_status("injector: image_raw", OK, action=send_image)
    graph.wait_until(lambda: not get_standby_nodes(graph, process), send_image)
    assert "standby" not in process.read_output()
    assert process.poll() is None
