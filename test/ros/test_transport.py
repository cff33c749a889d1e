import os
import time

import numpy as np
import pytest
from sensor_msgs.msg import Image
from support import bags

from sysuq_ros.ros.diagnostics import STALE
from sysuq_ros.ros.qos import create_qos_profile
from sysuq_ros.ros.transport import PROFILE_PATH, PROFILE_VARIABLES, configure_transport, get_transport_environment

OLD_VARIABLE, NEW_VARIABLE = PROFILE_VARIABLES


def test_1080p_images_reach_best_effort_subscriber(graph):
    """Nothing is retransmitted to such a subscriber, so each image must fit in the publisher's shared memory."""
    graph.start("injector_node", lossless=True)
    camera = graph.create_publisher("image_raw", Image)
    sizes = []
    small_image, large_image = (np.zeros(shape, np.uint8) for shape in ((2, 2, 3), (1080, 1920, 3)))
    profile = create_qos_profile(lossless=False, reliable=False)
    graph.node.create_subscription(Image, "image", lambda data: sizes.append(len(data)), profile, raw=True)
    graph.wait_until(lambda: sizes, lambda: camera.publish(bags.serialize_image(time.time_ns(), small_image)))
    for sent_count in range(1, 11):
        camera.publish(bags.serialize_image(time.time_ns(), large_image))
        graph.wait_until(
            lambda sent_count=sent_count: sum(size >= large_image.size for size in sizes) == sent_count, timeout_s=30
        )


def test_status_of_silent_best_effort_camera_names_profile(graph):
    graph.start("injector_node")
    graph.wait_for_status("injector: image_raw", STALE, "check its name")
    graph.create_publisher("image_raw", Image, reliable=False)
    graph.wait_for_status("injector: image_raw", STALE, "fastdds.xml")


@pytest.mark.parametrize(
    ("environment", "added_variable"),
    [
        ({"ROS_DISTRO": "humble"}, OLD_VARIABLE),
        ({"ROS_DISTRO": "kilted"}, NEW_VARIABLE),
        ({"ROS_DISTRO": "lyrical"}, NEW_VARIABLE),
        ({OLD_VARIABLE: "custom.xml"}, None),
        ({"ROS_DISTRO": "kilted", NEW_VARIABLE: "custom.xml"}, None),
        ({"ROS_DISTRO": "jazzy", OLD_VARIABLE: "custom.xml"}, None),
        ({"ROS_DISTRO": "jazzy", NEW_VARIABLE: "unread.xml"}, OLD_VARIABLE),
        ({"ROS_DISTRO": "humble", NEW_VARIABLE: "unread.xml"}, OLD_VARIABLE),
    ],
)
def test_transport_keeps_custom_profile_variable(monkeypatch, tmp_path, environment, added_variable):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", dict(environment))
        configure_transport()
        assert os.environ == environment | ({added_variable: str(PROFILE_PATH)} if added_variable else {})


def test_transport_keeps_profile_in_working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "DEFAULT_FASTDDS_PROFILES.xml").touch()
    assert get_transport_environment({}) == {}
    assert get_transport_environment({"ROS_DISTRO": "jazzy"}) == {OLD_VARIABLE: str(PROFILE_PATH)}  # another file name
