"""The whole chain of nodes over real DDS, and its agreement with the offline commands."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import PolygonStamped
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Bool, Float32
from support import bags
from vision_msgs.msg import Detection2DArray
from visualization_msgs.msg import MarkerArray

from sysuq_ros import perturbation
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.messages.cdr import CdrReader
from sysuq_ros.messages.definitions import DETECTIONS, IMAGE, POLYGON
from sysuq_ros.messages.detections import DetectionDecoder, encode_detections
from sysuq_ros.messages.images import LazyImage, decode_image, encode_image
from sysuq_ros.messages.polygons import encode_polygon
from sysuq_ros.recordings.bag_storage import Bag
from sysuq_ros.recordings.bag_writer import IMAGE_TOPIC
from sysuq_ros.recordings.frame_export import export_frames
from sysuq_ros.recordings.reader import open_source
from sysuq_ros.reports.dashboard import NO_HEARTBEAT_BANNER
from sysuq_ros.ros.conversions import decode_advisory, decode_reading
from sysuq_ros.ros.diagnostics import ERROR, OK, STALE, WARN
from sysuq_ros.simulation.landings import FRAME_COUNT, FRAME_RATE_HZ, LANDINGS
from sysuq_ros.simulation.world import World, render_jpeg

MODEL_OPTIONS = ("--model", RUNWAY_MODEL, "--calibration", RUNWAY_CALIBRATION)
NODE_PARAMETERS = {
    "injector": {},
    "detector": {"model": RUNWAY_MODEL, "threads": 1},
    "tracker": {"monitor": "required"},
    "monitor": {"calibration": RUNWAY_CALIBRATION},
}
REPLAY_PARAMETERS = {"lossless": True, "timeout": 90}  # a monitor that compiles can lag far behind the detector


def start_replay_nodes(graph, parameters_by_node, in_one_process):
    if in_one_process:
        merged = {name: value for parameters in parameters_by_node.values() for name, value in parameters.items()}
        graph.start("pipeline", stages=",".join(parameters_by_node), **merged, **REPLAY_PARAMETERS)
    else:
        for node_name, parameters in parameters_by_node.items():
            graph.start(f"{node_name}_node", **parameters, **REPLAY_PARAMETERS)


def export_noisy_frames(bag, noise_amount):
    """Write the frames of `bag` as the injector perturbs them, and return their directory."""
    images, add_noise = open_source(bag).images, perturbation("gaussian_noise", noise_amount)

    def read_noisy_images():
        for stamp_ns, image in images.read():
            yield stamp_ns, LazyImage.from_pixels(add_noise(image.decode(), stamp_ns))

    indices = np.arange(len(images.get_stamps_ns()))
    export_frames({"noisy": replace(images, read=read_noisy_images)}, {"noisy": indices}, Path("frames"), lambda: None)
    return "frames"


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def read_headers(messages):
    return [CdrReader(data).read_header() for data in messages]


@pytest.mark.parametrize("in_one_process", [False, True])
def test_lossless_replay_equals_offline_tracks_and_readings(graph, sysuq, in_one_process, state_directory):
    sysuq("simulate", "bags", "--landing", "gusts_truck_crossing")
    bag, noise_amount = Path("bags/gusts_truck_crossing"), 0.08 * in_one_process
    frame_directory = export_noisy_frames(bag, noise_amount)
    sysuq("track", frame_directory, "--model", RUNWAY_MODEL, "--tracker", "naive", "-o", "tracks.txt")
    sysuq("monitor", bag, *MODEL_OPTIONS, "--perturb", f"gaussian_noise={noise_amount}", "-o", "readings.csv")

    start_replay_nodes(graph, NODE_PARAMETERS | {"injector": {"amount": noise_amount}}, in_one_process)
    camera = graph.create_publisher("image_raw/compressed", CompressedImage)
    tracks, readings = graph.collect("tracks", Detection2DArray, True), graph.collect("reading", DiagnosticArray, True)
    graph.wait_for_discovery(NODE_PARAMETERS, [camera])
    frames = [data for _, data in Bag(bag).read_messages([IMAGE_TOPIC])]
    for data in frames:
        camera.publish(data)
    graph.wait_until(lambda: len(tracks) == len(readings) == len(frames))

    assert read_headers(tracks) == read_headers(readings) == read_headers(frames)
    live_readings = [decode_reading(data).reading for data in readings]
    assert [
        (reading.set_size, reading.evidence, reading.health, str(reading.out_of_calibration), reading.cause or "")
        for reading in live_readings
    ] == [
        (float(row["set_size"]), float(row["evidence"]), float(row["health"]), row["out_of_calibration"], row["cause"])
        for row in read_csv("readings.csv")
    ]
    assert live_readings[-1].is_alarm == in_one_process
    assert in_one_process or live_readings[0].warming_up
    assert not list(state_directory.rglob("*.json"))
    if in_one_process:
        assert graph.node.count_subscribers("image") == 0  # no image went through DDS between the nodes
    boxes, expected_rows = DetectionDecoder().decode(tracks)[1], np.loadtxt("tracks.txt", delimiter=",")
    sizes = boxes.corners[:, 2:] - boxes.corners[:, :2]
    np.testing.assert_allclose(
        np.column_stack((boxes.frame + 1, boxes.id, boxes.corners[:, :2], sizes, boxes.score)),
        expected_rows[:, :7],
        atol=1e-6,
    )


@pytest.mark.parametrize("in_one_process", [False, True])
def test_lossless_replay_equals_evaluator_advisory(graph, sysuq, in_one_process):
    """The landing has a truck, an interval without outlines, a gap in its stamps and two black seconds."""
    world = World(LANDINGS["gusts_truck_crossing"])
    stamps_ns = [10**18 + round(1e9 * (index + 150 * (index >= 100)) / FRAME_RATE_HZ) for index in range(FRAME_COUNT)]
    images, outlines, truth = [], [], []
    for frame_index, stamp_ns in enumerate(stamps_ns):
        pixels = render_jpeg(world, frame_index).decode() * np.uint8(frame_index < 120)
        images.append(encode_image(stamp_ns, "camera", LazyImage.from_pixels(pixels)))
        truth.append(encode_detections(stamp_ns, "camera", world.get_ground_truth(frame_index)))
        if not 16 <= frame_index < 24:
            outlines.append(encode_polygon(stamp_ns, "camera", world.get_runway_outline(frame_index)))
    topics = {"/image": (IMAGE, images), "/runway": (POLYGON, outlines), "/ground_truth": (DETECTIONS, truth)}
    Path("study.yaml").write_text(
        f"recordings: {bags.write_bag(Path('bag'), topics)}\ndesigns: [naive]\nrobustness: {{sweep: no}}"
    )
    sysuq("evaluate", "study.yaml", *MODEL_OPTIONS, "--out", "out")
    rows = read_csv("out/advisory.csv")
    expected_states = [row["state"] for row in rows for _ in range(int(row["frames"]))]
    assert set(expected_states) == {"clear", "occupied", "unknown"}
    monitor_causes = [row["cause"] for row in rows if "monitor" in row["cause"]]
    assert monitor_causes[0].endswith("warming up")
    assert not monitor_causes[-1].endswith("warming up")

    parameters_by_node = {name: NODE_PARAMETERS[name] for name in ("detector", "monitor", "tracker")}
    start_replay_nodes(graph, parameters_by_node, in_one_process)
    camera, runway = graph.create_publisher("image", Image), graph.create_publisher("runway", PolygonStamped)
    advisories = graph.collect("advisory", DiagnosticArray, raw=True)
    for part in ("detector: image", "monitor: image", "tracker: detections"):
        graph.wait_for_status(part, STALE)
    graph.wait_until(lambda: advisories)
    graph.wait_for_discovery(parameters_by_node, [camera, runway])
    for publisher, messages in ((camera, images), (runway, outlines)):
        for data in messages:
            publisher.publish(data)
    graph.wait_until(lambda: any(CdrReader(data).read_stamp() == stamps_ns[-1] for data in advisories[-5:]))
    live_states = {(CdrReader(data).read_stamp(), decode_advisory(data).advisory.state.value) for data in advisories}
    frame_states = sorted((stamp_ns, state) for stamp_ns, state in live_states if stamp_ns in stamps_ns)
    assert frame_states == list(zip(stamps_ns, expected_states, strict=True))


def test_live_chain_reports_noise_recovery_and_dead_monitor(graph):
    graph.start(
        "pipeline", stages="simulator,injector,detector,tracker,dashboard", model=RUNWAY_MODEL, threads=1, timeout=3
    )
    monitor = graph.start("monitor_node", calibration=RUNWAY_CALIBRATION, timeout=3)
    flags, incursions = graph.collect("out_of_calibration", Bool), graph.collect("incursion", Bool)
    healths = graph.collect("health", Float32)
    graph.wait_for_status("monitor: alarm", OK)
    graph.wait_until(lambda: healths and healths[-1].data > 0.9)
    assert graph.wait_for_status("dashboard: display", OK, "IN CALIBRATION")["images drawn"] == "0"
    assert graph.wait_for_status("detector: model", OK)["device"] == "cpu"
    graph.wait_until(lambda: any(not incursion.data for incursion in incursions))
    first_index = len(incursions)

    assert "takes 0 to 1" in graph.set_parameter("injector", "amount", 7).reason
    assert "did you mean 'fog'" in graph.set_parameter("injector", "kind", "fogg").reason
    assert "takes 1 to" in graph.set_parameter("injector", "kind", "shot_noise").reason
    assert graph.set_parameter("injector", "amount", 0.1).successful
    graph.wait_for_status("injector: perturbation", WARN)
    assert graph.wait_for_status("monitor: alarm", ERROR)["cause"] == "low health: the image looks noisy"
    graph.wait_until(lambda: healths[-1].data < 0.6)
    graph.wait_until(lambda: flags[-1].data)
    graph.wait_for_status("dashboard: display", OK, "OUT OF CALIBRATION")
    assert graph.set_parameter("injector", "amount", 0).successful
    graph.wait_until(lambda: not flags[-1].data)
    assert any(incursion.data for incursion in incursions[first_index:])
    graph.wait_until(lambda: graph.wait_for_status("dashboard: display", OK)["runway"] == "clear")

    monitor.kill()
    graph.wait_for_status("dashboard: display", OK, NO_HEARTBEAT_BANNER.title)
    flag_count = len(flags)
    images, markers = graph.collect("dashboard/image", Image, True), graph.collect("dashboard/markers", MarkerArray)
    graph.wait_until(lambda: len(images) > 3 and markers)
    assert len(flags) == flag_count
    graph.wait_for_status("tracker: advisory", STALE, "the monitor is silent")
    assert tuple(decode_image(images[-1])[1].decode()[2, 200]) == NO_HEARTBEAT_BANNER.colour
    assert NO_HEARTBEAT_BANNER.title in markers[-1].markers[0].text
