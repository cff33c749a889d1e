import numpy as np
import pytest
from rclpy.qos import HistoryPolicy, ReliabilityPolicy
from support import bags
from support.cameras import render_frame

from sysuq_ros import InputError
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.messages.images import LazyImage
from sysuq_ros.ros import images
from sysuq_ros.ros.model_info import get_local_model_info

DETECTOR = {"model": RUNWAY_MODEL, "threads": 1}


def get_subscribed_topics(local_nodes):
    return [subscription.topic_name for host in local_nodes.process.nodes for subscription in host.subscriptions]


def send_frame(local_nodes, frame_index=0):
    local_nodes.advance(1 / 6)
    local_nodes.send("image", bags.serialize_image(local_nodes.now_ns, render_frame(frame_index)))


@pytest.mark.parametrize("order", [("detector", "monitor"), ("monitor", "detector")])
def test_process_subscribes_once_to_each_external_topic(local_nodes, order):
    parameters = {"detector": DETECTOR, "monitor": {"calibration": RUNWAY_CALIBRATION}}
    for name in order:
        local_nodes.start(name, **parameters[name])
    assert get_subscribed_topics(local_nodes) == ["/image"]


def test_process_decodes_each_image_once(local_nodes, monkeypatch):
    decoded_indices = []

    def decode_image(data, bit_depth):
        frame_index = len(decoded_indices)
        return 0, LazyImage(lambda: decoded_indices.append(frame_index) or render_frame(frame_index))

    monkeypatch.setattr(images, "decode_image", decode_image)
    nodes = [local_nodes.start("detector", **DETECTOR), local_nodes.start("monitor", calibration=RUNWAY_CALIBRATION)]
    for _ in range(3):
        send_frame(local_nodes)
    assert [node.inputs["image"].handled_count for node in nodes] == [3, 3]
    assert decoded_indices == [0, 1, 2]


def test_shared_subscription_outlives_deactivation_of_its_first_node(local_nodes):
    detector = local_nodes.start("detector", **DETECTOR)
    monitor = local_nodes.start("monitor", calibration=RUNWAY_CALIBRATION)
    detector.host.trigger_deactivate()
    send_frame(local_nodes)
    assert (detector.inputs["image"].handled_count, monitor.inputs["image"].handled_count) == (0, 1)


def test_listener_switches_to_dds_after_local_publisher_is_cleaned_up(local_nodes):
    detector = local_nodes.start("detector", **DETECTOR)
    local_nodes.start("tracker", advisory=False, monitor="off")
    detector.host.trigger_deactivate()
    detector.host.trigger_cleanup()
    local_nodes.process.bus.refresh()
    assert get_subscribed_topics(local_nodes) == ["/detections", "/detections/model_info"]


def test_model_info_is_available_in_process(local_nodes):
    detector = local_nodes.start("detector", **DETECTOR)
    tracker = local_nodes.start("tracker", advisory=False)
    assert get_local_model_info(tracker, tracker.inputs["detections"]).provenance == detector.model.provenance


def test_lost_count_is_unknown_without_sequence_numbers(local_nodes):
    injector = local_nodes.start("injector")
    (subscription,) = injector.host.subscriptions
    subscription.callback(bags.serialize_image(local_nodes.now_ns, np.zeros((2, 2, 3), np.uint8)), {})
    assert local_nodes.get_status(injector, "image_raw").values["lost"] == "unknown"


def test_lost_count_sums_gaps_in_sequence_numbers(local_nodes):
    injector = local_nodes.start("injector")
    (subscription,) = injector.host.subscriptions
    for sequence_number in (7, 8, 11):
        local_nodes.advance(0.1)
        info = {"publisher_gid": {"data": b"a"}, "publication_sequence_number": sequence_number}
        subscription.callback(bags.serialize_image(local_nodes.now_ns, np.zeros((2, 2, 3), np.uint8)), info)
    assert local_nodes.get_status(injector, "image_raw").values["lost"] == 2


def test_qos_overrides_apply_to_publisher_and_subscription(local_nodes):
    overrides = {
        "qos_overrides./image.publisher.reliability": "best_effort",
        "qos_overrides./image_raw.subscription.history": "keep_all",
    }
    host = local_nodes.start("injector", **overrides).host
    (publisher,) = (publisher for publisher in host.publishers if publisher.topic_name == "/image")
    (subscription,) = host.subscriptions
    assert publisher.qos_profile.reliability == ReliabilityPolicy.BEST_EFFORT
    assert subscription.qos_profile.history == HistoryPolicy.KEEP_ALL


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("/image.publisher.reliabilty", "reliable", "did you mean 'reliability'"),
        ("/image.subscriber.depth", 1, "did you mean 'subscription'"),
        ("/image.publisher.reliability", "best-effort", "did you mean 'best_effort'"),
        ("/image.publisher.depth", 0, "depth.*not 0"),
        ("/image.publisher.deadline", 0.5, "deadline.*not 0.5"),
        ("image.publisher.depth", 1, "/FULL/TOPIC"),
        ("/imag.publisher.depth", 1, "did you mean '/image'"),
    ],
)
def test_invalid_qos_override_is_rejected(local_nodes, name, value, reason):
    with pytest.raises(InputError, match=reason):
        local_nodes.start("injector", **{f"qos_overrides.{name}": value})


def test_conflicting_qos_overrides_of_shared_subscription_are_rejected(local_nodes):
    name = "qos_overrides./image.subscription.depth"
    local_nodes.start("detector", **DETECTOR, **{name: 1})
    with pytest.raises(InputError, match="two values"):
        local_nodes.start("monitor", calibration=RUNWAY_CALIBRATION, **{name: 2})
