"""Faulty cameras, detectors and models, in front of the monitor and the tracker."""

import time
from itertools import count

import cv2
import pytest
from diagnostic_msgs.msg import DiagnosticArray
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Bool, Float32, Header
from std_srvs.srv import Trigger
from support import bags, models
from support.cameras import create_sender, render_frame
from support.classifiers import generate_images, simulate_classifier_outputs
from support.scenes import write_street_scene
from vision_msgs.msg import Detection2DArray

from sysuq_ros import InputError, Monitor
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.messages.classifications import encode_classification
from sysuq_ros.ros.conversions import decode_reading
from sysuq_ros.ros.diagnostics import ERROR, OK, STALE, WARN

FRAME_PERIOD_S = 0.1
MAX_FRAME_COUNT = 500


def repeat_until(local_nodes, action, condition):
    """Advance by one frame and call `action`, until `condition()` is true."""
    for _ in range(MAX_FRAME_COUNT):
        local_nodes.advance(FRAME_PERIOD_S)
        action()
        if condition():
            return
    pytest.fail(f"the condition is still false after {MAX_FRAME_COUNT} frames")


def repeat_until_status(local_nodes, action, node, part, level, text=""):
    def is_reported():
        status = local_nodes.get_status(node, part)
        return status.level == level and text in status.summary

    repeat_until(local_nodes, action, is_reported)


@pytest.mark.parametrize("reliable", [True, False])
def test_pipeline_survives_bad_cameras_without_reading_healthy(graph, reliable):
    graph.start("pipeline", model=RUNWAY_MODEL, calibration=RUNWAY_CALIBRATION, threads=1)
    flags, incursions = graph.collect("out_of_calibration", Bool), graph.collect("incursion", Bool)
    graph.wait_for_status("detector: image", STALE, f"/{graph.namespace}/image")
    health = graph.collect("health", Float32)
    graph.wait_until(lambda: flags and incursions and health)
    assert all(flag.data for flag in flags)
    assert not any(message.data for message in health)

    camera = graph.create_publisher("image", Image, reliable)
    graph.wait_for_status("monitor: alarm", OK, action=create_sender(camera))
    bad_cameras = (
        (lambda: camera.publish(b"\0\1\0\0junk"), "detector: image", "mid-field"),
        (create_sender(camera, encoding="32FC1"), "detector: image", "32FC1"),
        (create_sender(camera, lambda image: image[:144]), "monitor: detections", "144"),
    )
    for send_bad_frame, part, reason in bad_cameras if reliable else ():
        graph.wait_for_status(part, ERROR, reason, send_bad_frame)
        graph.wait_until(lambda: flags[-1].data, send_bad_frame)
        graph.wait_until(lambda: not flags[-1].data, create_sender(camera))
    graph.wait_until(lambda: health[-1].data > 0.8, create_sender(camera))
    graph.wait_until(lambda: flags[-1].data and health[-1].data == 0, timeout_s=5)
    assert all(flag.data for flag in incursions)  # no outline was published


def test_pipeline_accepts_compressed_camera_that_starts_later(graph):
    graph.start("pipeline", model=RUNWAY_MODEL, calibration=RUNWAY_CALIBRATION, threads=1)
    graph.wait_for_status("monitor: image", STALE)
    camera, frame_indices = graph.create_publisher("image", CompressedImage), count()

    def send_frame():
        jpeg = cv2.imencode(".jpg", render_frame(next(frame_indices)))[1]
        header = Header(stamp=graph.node.get_clock().now().to_msg())
        camera.publish(CompressedImage(header=header, format="jpeg", data=jpeg.tobytes()))

    for part in ("detector: image", "monitor: image"):
        graph.wait_for_status(part, OK, action=send_frame)


def test_tracker_follows_external_detector_through_restart_and_clock_reset(graph):
    graph.start("tracker_node", runway_polygon="[0, 0, 100, 0, 100, 100, 0, 100]", min_score=0, check_age=False)
    tracks, incursions = graph.collect("tracks", Detection2DArray), graph.collect("incursion", Bool)
    for center_x, is_occupied in ((50, True), (500, False)):
        detector, stamps_ns = graph.create_publisher("detections", Detection2DArray), iter(bags.make_stamps_ns(9000))
        detections = [((center_x, 50, 20, 20), {"truck": 0.99}, ""), ((5, 1, 0, 0), {"truck": 1}, "")]
        tracks.clear()

        def send_detections(detector=detector, stamps_ns=stamps_ns, detections=detections):
            detector.publish(bags.serialize_detections(next(stamps_ns), detections))

        graph.wait_until(
            lambda expected=is_occupied: len(tracks) > 20 and incursions[-1].data == expected, send_detections
        )
        (track,) = tracks[-1].detections
        assert (track.results[0].hypothesis.class_id, track.bbox.center.position.x) == ("truck", center_x)
        graph.node.destroy_publisher(detector)
        graph.wait_for_status("tracker: detections", STALE)
        graph.wait_until(lambda: incursions[-1].data, timeout_s=5)


@pytest.mark.parametrize(
    ("name", "parameters", "reason"),
    [
        ("monitor", {"calibration": "absent.json"}, r"cannot read absent\.json"),
        ("tracker", {"design": "histogram"}, "histogram.*fitted"),
    ],
)
def test_node_with_unusable_file_fails_to_configure(local_nodes, name, parameters, reason):
    with pytest.raises(InputError, match=reason):
        local_nodes.start(name, **parameters)


def test_monitor_without_any_check_fails_to_configure(local_nodes, tmp_path):
    probabilities = simulate_classifier_outputs(100)[0]
    Monitor.calibrate(probabilities, images=generate_images(100), channels="image").save(tmp_path / "calibration.json")
    with pytest.raises(InputError, match="use_images"):
        local_nodes.start("monitor", calibration=tmp_path / "calibration.json", use_images=False)


def test_monitor_latches_behind_external_classifier_until_reset(local_nodes, tmp_path):
    path = tmp_path / "calibration.json"
    Monitor.calibrate(*simulate_classifier_outputs(3000, 3), false_alarm_every=10_000, classes="abc").save(path)
    prediction_sets = local_nodes.collect("prediction_set")
    monitor = local_nodes.start("monitor", calibration=path, latch=True)
    nominal_rows = iter(simulate_classifier_outputs(5000, 3, seed=1)[0])

    def send_row(row=None):
        scores = dict(zip("cba", (next(nominal_rows) if row is None else row)[::-1], strict=True))
        local_nodes.send("classification", encode_classification(local_nodes.now_ns, "", scores))

    repeat_until_status(local_nodes, send_row, monitor, "alarm", OK)
    repeat_until_status(local_nodes, lambda: send_row([0.34, 0.33, 0.33]), monitor, "alarm", ERROR)
    assert list(prediction_sets[-1].value)[:2] == ["a", "b"]
    for _ in range(200):
        repeat_until(local_nodes, send_row, lambda: True)
        assert local_nodes.get_status(monitor, "alarm").level == ERROR
    (reset_service,) = (service for service in monitor.host.services if service.srv_type is Trigger)
    assert reset_service.callback(Trigger.Request(), Trigger.Response()).success
    repeat_until_status(local_nodes, send_row, monitor, "alarm", OK)


@pytest.fixture
def scores_only_monitor(local_nodes, tmp_path):
    """A monitor whose calibration has neither images nor labels."""
    Monitor.calibrate(simulate_classifier_outputs(3000, 3)[0], classes="abc").save(tmp_path / "calibration.json")
    return local_nodes.start("monitor", calibration=tmp_path / "calibration.json")


def test_scores_only_monitor_detects_frozen_camera(local_nodes, scores_only_monitor):
    rows = iter(simulate_classifier_outputs(5000, 3, seed=1)[0])

    def send_frame(image=None):
        if image is not None:
            local_nodes.send("image", bags.serialize_image(local_nodes.now_ns, image))
        scores = dict(zip("abc", next(rows), strict=True))
        local_nodes.send("classification", encode_classification(local_nodes.now_ns, "", scores))

    repeat_until_status(local_nodes, send_frame, scores_only_monitor, "alarm", OK)
    repeat_until_status(
        local_nodes, lambda: send_frame(render_frame(0)), scores_only_monitor, "alarm", ERROR, "frozen camera"
    )


def test_scores_only_monitor_publishes_no_health_or_sets(scores_only_monitor):
    topics = {publisher.topic_name for publisher in scores_only_monitor.host.publishers}
    assert not topics & {"/health", "/set_size", "/prediction_set"}


def test_reading_without_images_has_no_health(local_nodes):
    readings = local_nodes.collect("reading")
    local_nodes.start("monitor", calibration="package://sysuq_ros/models/runway_calibration.json")
    repeat_until(
        local_nodes,
        lambda: local_nodes.send("detections", bags.serialize_detections(local_nodes.now_ns, [])),
        lambda: readings and "no image on" in (readings[-1].value[0].cause or ""),
    )
    reading = readings[-1].value[0]
    assert (reading.out_of_calibration, reading.health, reading.evidence) == (True, 0, 1)


def test_monitor_warns_of_other_conditions_then_alarms_for_another_model(graph, tmp_path):
    detector = graph.start("detector_node", model=RUNWAY_MODEL, min_score=0.5, threads=1, check_age=False)
    graph.start("monitor_node", calibration=RUNWAY_CALIBRATION, check_age=False)
    readings = graph.collect("reading", DiagnosticArray, raw=True)
    stamps_ns = count(time.time_ns(), 10**9 // 30)  # the stamps set the rate, however fast this machine sends
    send_frame = create_sender(graph.create_publisher("image", Image), get_stamp_ns=stamps_ns.__next__)
    graph.wait_for_status("monitor: conditions", WARN, "made at 6 frames per second, now 30", send_frame)
    graph.wait_for_status("monitor: conditions", WARN, "min_score 0.20, now 0.50", send_frame)

    detector.terminate()
    detector.wait()
    other_model = models.save_bright_cell_detector(tmp_path / "model.onnx", "vehicle")
    graph.start("detector_node", model=other_model, check_age=False)
    graph.wait_for_status("monitor: alarm", ERROR, "another model", send_frame)
    graph.wait_until(lambda: "another model" in (decode_reading(readings[-1])[0].cause or ""), send_frame)
    reading = decode_reading(readings[-1])[0]
    assert (reading.out_of_calibration, reading.health, reading.evidence) == (True, 0, 1)


def test_tracker_publishes_contract_risk_and_warns_above_alpha(local_nodes, sysuq, tmp_path):
    scenes = [write_street_scene(f"scene{seed}", seed) for seed in range(2)]
    sysuq("spec", *scenes, "--level", "mean_confidence", "--threshold", 0.4, "--alpha", 0.2, "-o", "c.json", status=3)
    risks = local_nodes.collect("risk")
    tracker = local_nodes.start("tracker", contract=tmp_path / "c.json", advisory=False)

    def send_scores(scores=(0.8, 1.0)):  # no track of the contract had a score of 1
        detections = [((90 * index, 0, 20, 20), {"a": score}, "") for index, score in enumerate(scores)]
        local_nodes.send("detections", bags.serialize_detections(local_nodes.now_ns, detections))

    def send_scores_and_health():
        local_nodes.send("out_of_calibration", Bool(data=False))
        local_nodes.send("health", Float32(data=0.4))
        send_scores()

    repeat_until_status(local_nodes, lambda: send_scores([0.8]), tracker, "risk", OK)
    repeat_until_status(local_nodes, send_scores, tracker, "risk", WARN)
    repeat_until(local_nodes, send_scores, lambda: risks[-1] == pytest.approx(0.5, abs=0.03))
    repeat_until(local_nodes, send_scores_and_health, lambda: risks[-1] == pytest.approx(1 - 0.4 * 0.5, abs=0.02))
    repeat_until(local_nodes, send_scores, lambda: risks[-1] == 1)  # the monitor has died
    repeat_until(local_nodes, send_scores_and_health, lambda: risks[-1] < 1)
    repeat_until_status(local_nodes, lambda: None, tracker, "risk", STALE, "1.000")
    local_nodes.advance(FRAME_PERIOD_S)
    assert risks[-1] == 1
