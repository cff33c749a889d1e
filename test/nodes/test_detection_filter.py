"""Settings of the tracker node that drop detections: `class_map` and `min_score`."""

import time

import pytest
from std_msgs.msg import Bool, String
from support.runway import PARKED, SQUARE, TRUCK, make_boxes
from vision_msgs.msg import Detection2DArray

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.inference.settings import RUNWAY_MODEL
from sysuq_ros.messages.detections import encode_detections
from sysuq_ros.ros.diagnostics import ERROR, OK, STALE, WARN
from sysuq_ros.ros.model_info import ModelInfo

RUNWAY_POLYGON = SQUARE.ravel().tolist()


class TrackerRig:
    def __init__(self, local_nodes, **parameters):
        self.local_nodes = local_nodes
        self.flags = local_nodes.collect("incursion")
        self.node = local_nodes.start("tracker", runway_polygon=RUNWAY_POLYGON, **parameters)

    def send_frames(self, corners, class_name="vehicle", score=0.9, frame_count=20):
        for _ in range(frame_count):
            self.local_nodes.advance(0.1)
            boxes = make_boxes([(corners, score)], class_name)
            self.local_nodes.send("detections", encode_detections(self.local_nodes.now_ns, "camera", boxes))

    def send_model_classes(self, *classes):
        model_info = ModelInfo(provenance=Provenance(classes=classes))
        self.local_nodes.send("detections/model_info", String(data=model_info.model_dump_json()))

    def get_status(self):
        return self.local_nodes.get_status(self.node, "filters")


@pytest.mark.parametrize("class_map", ["vehicel=truck", "lorry=truck", "person=person,lorry=truck"])
@pytest.mark.parametrize("score", [0.9, 0.3])
def test_unmatched_name_never_clears_dropped_object(local_nodes, class_map, score):
    rig = TrackerRig(local_nodes, class_map=class_map)
    rig.send_frames(PARKED, "person", frame_count=1)
    rig.send_frames(TRUCK, score=score)
    assert all(rig.flags)


def test_unmatched_name_is_error_with_counts(local_nodes):
    rig = TrackerRig(local_nodes, class_map="lorry=truck")
    rig.send_frames(PARKED)
    status = rig.get_status()
    assert (status.level, status.values) == (ERROR, {"confident 'vehicle' outside class_map": 20})
    assert "'lorry', which has matched no class, and drops vehicle" in status.summary


def test_name_outside_model_classes_is_error_until_model_changes(local_nodes):
    rig = TrackerRig(local_nodes, class_map="vehicle=truck,persn=person")
    rig.send_model_classes("vehicle", "person")
    rig.send_frames(PARKED)
    assert all(rig.flags)
    assert rig.get_status()[1:3] == (
        ERROR,
        "class_map names 'persn', which is not a class of the model: did you mean 'person'?",
    )
    rig.send_model_classes("vehicle", "persn")
    rig.send_frames(PARKED)
    assert (rig.flags[-1], rig.get_status().level) == (False, OK)


def test_name_outside_local_model_classes_fails_configuration(local_nodes):
    local_nodes.start("detector", model=RUNWAY_MODEL, threads=1)
    with pytest.raises(InputError, match=r"class_map names 'vehicel'.*did you mean 'vehicle'"):
        local_nodes.start("tracker", class_map="vehicel=truck")


@pytest.mark.parametrize(("class_map", "level"), [("Vehicle=truck", WARN), ("vehicle=truck,bird=", OK)])
def test_valid_class_map_counts_dropped_class_and_reads_clear(local_nodes, class_map, level):
    rig = TrackerRig(local_nodes, class_map=class_map)
    rig.send_model_classes("vehicle", "bird")
    rig.send_frames(TRUCK, "bird")
    status = rig.get_status()
    assert (rig.flags[-1], status.level, status.values) == (False, level, {"confident 'bird' outside class_map": 20})


@pytest.mark.parametrize(
    ("class_map", "reason"),
    [("vehicle", "entry 'vehicle' is malformed"), ("=truck", "entry '=truck'"), ("bird=", "'bird=' keeps no class")],
)
def test_invalid_class_map_fails_configuration(local_nodes, class_map, reason):
    with pytest.raises(InputError, match=reason):
        local_nodes.start("tracker", class_map=class_map)


def test_high_min_score_is_counted_and_never_clears_object(local_nodes):
    rig = TrackerRig(local_nodes, min_score=0.95)
    rig.send_frames(TRUCK)
    status = rig.get_status()
    assert (status.level, status.values) == (WARN, {"confident boxes under min_score": 20})
    assert "min_score 0.95" in status.summary
    assert all(rig.flags)


def test_class_map_typo_is_reported_over_dds(graph):
    graph.start("tracker_node", class_map="vehicel=truck", runway_polygon=RUNWAY_POLYGON)
    publisher, flags = graph.create_publisher("detections", Detection2DArray), graph.collect("incursion", Bool)

    def send_truck():
        publisher.publish(encode_detections(time.time_ns(), "camera", make_boxes([(TRUCK, 0.9)])))

    counts = graph.wait_for_status("tracker: filters", ERROR, "did you mean 'vehicle'?", send_truck)
    assert int(counts["confident 'vehicle' outside class_map"]) > 0
    graph.wait_for_status("tracker: advisory", STALE, "class_map drops an object", send_truck)
    graph.wait_until(lambda: len(flags) > 20, send_truck)
    assert all(flag.data for flag in flags)
