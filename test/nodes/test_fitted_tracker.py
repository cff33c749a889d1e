"""A tuned tracker and its score map, in the nodes."""

from itertools import islice

import numpy as np
from sensor_msgs.msg import Image
from support.manual import REPOSITORY_ROOT
from support.runway import SQUARE, TRUCK, make_boxes
from vision_msgs.msg import Detection2DArray

from sysuq_ros import Detector, Tracker, read
from sysuq_ros.inference.settings import RUNWAY_MODEL, RUNWAY_TUNED
from sysuq_ros.messages.detections import encode_detections
from sysuq_ros.messages.images import LazyImage, encode_image
from sysuq_ros.ros.diagnostics import ERROR, OK
from sysuq_ros.tracking.advisory import AdvisoryState


def get_scores(message):
    return [detection.results[0].hypothesis.score for detection in message.detections]


def test_demo_pipeline_maps_scores_once_and_publishes_both(graph, tmp_path):
    detector_file = tmp_path / "detector.yaml"
    detector_file.write_text(f"/**/detector: {{ros__parameters: {{fitted: {RUNWAY_TUNED}}}}}")
    arguments = ("--params-file", REPOSITORY_ROOT / "config/demo.yaml", "--params-file", detector_file)
    parameters = {"model": RUNWAY_MODEL, "lossless": True, "advisory": False, "timeout": 60}
    graph.start("pipeline", *arguments, stages="detector,tracker", **parameters)
    outputs = {topic: graph.collect(topic, Detection2DArray) for topic in ("detections", "mapped_detections", "tracks")}
    camera = graph.create_publisher("image", Image)
    graph.wait_for_discovery(("detector", "tracker"), [camera])
    frames = list(islice(read(REPOSITORY_ROOT / "bags/noon_truck_crossing"), 30))
    graph.wait_for_status("detector: score map", OK)

    detector = Detector(RUNWAY_MODEL, fitted=RUNWAY_TUNED, device="cpu", threads=1)
    tracker = Tracker(fitted=RUNWAY_TUNED)
    for frame in frames:
        camera.publish(encode_image(round(frame.stamp * 1e9), "camera", LazyImage.from_pixels(frame.image)))
        detections = detector(frame.image)
        tracks = tracker.update(detections.boxes, detections.scores, frame.stamp, detections.labels)
    last_nanosec = round(frames[-1].stamp * 1e9) % 10**9
    graph.wait_until(
        lambda: all(
            len(messages) > 25 and messages[-1].header.stamp.nanosec == last_nanosec for messages in outputs.values()
        )
    )
    assert tracks.confirmed.any()
    np.testing.assert_allclose(get_scores(outputs["detections"][-1]), detections.raw_scores)
    np.testing.assert_allclose(get_scores(outputs["mapped_detections"][-1]), detections.scores, atol=1e-5)
    np.testing.assert_allclose(get_scores(outputs["tracks"][-1]), tracks.existence[tracks.confirmed], atol=1e-4)


def test_tuned_tracker_started_after_detector_rejects_mapped_scores(graph):
    graph.start("detector_node", model=RUNWAY_MODEL, fitted=RUNWAY_TUNED, device="cpu")
    graph.wait_until_active("detector")  # so the model's information reaches the tracker as a late joiner
    graph.start("tracker_node", "-r", "detections:=mapped_detections", fitted=RUNWAY_TUNED)
    graph.wait_for_status("tracker: conditions", ERROR, "takes raw scores")


def test_fallback_tracker_alerts_on_low_confidence_object(local_nodes):
    local_nodes.start("tracker", fitted=RUNWAY_TUNED, runway_polygon=SQUARE.ravel().tolist())
    tracks, advisories = local_nodes.collect("tracks"), local_nodes.collect("advisory")
    for _ in range(11):
        local_nodes.advance(0.1)
        local_nodes.send("detections", encode_detections(local_nodes.now_ns, "camera", make_boxes([(TRUCK, 0.7)])))
    assert advisories[-1].value.advisory.state is AdvisoryState.OCCUPIED
    assert [len(message.value) for message in tracks] == [0] * 11
