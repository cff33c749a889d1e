"""The MCAP file of `sysuq track`, read with the reference MCAP reader and Foxglove's schemas."""

import io
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from foxglove.messages import ImageAnnotations
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from mcap.reader import make_reader
from mcap_ros2.decoder import DecoderFactory
from PIL import Image

from sysuq_ros import Tracker, evaluate, read
from sysuq_ros.core.progress import ignore_progress
from sysuq_ros.datasets import loading
from sysuq_ros.datasets.settings import DatasetSettings
from sysuq_ros.evaluation.recording_tracking import create_tracker, track_recording
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL, RUNWAY_TUNED
from sysuq_ros.messages.definitions import FOXGLOVE_MSGS
from sysuq_ros.reports.track_export import write_viewer_file

BAG = Path(__file__).parents[2] / "bags/noon_truck_crossing"
BOX_TOPICS = ("/detections", "/tracks", "/probationary_tracks", "/ground_truth")
WARM_UP_FRAME_COUNT = 9  # at 6 Hz
EXPECTED_TOPICS = {
    *BOX_TOPICS,
    *(f"/overlay{topic}" for topic in (*BOX_TOPICS, "/monitor")),
    "/health",
    "/out_of_calibration",
}


def read_messages(path):
    messages_by_topic = defaultdict(list)
    with Path(path).open("rb") as file:
        reader = make_reader(file, validate_crcs=True, decoder_factories=[DecoderFactory()])
        for _, channel, _, message in reader.iter_decoded_messages():
            messages_by_topic[channel.topic].append(message)
    return messages_by_topic


@pytest.fixture(scope="module")
def viewer_file(tmp_path_factory):
    settings = DatasetSettings(recordings=BAG, detector={"model": RUNWAY_MODEL})
    tracker = create_tracker(None, RUNWAY_TUNED, {}, None)
    tracked = track_recording(settings, tracker, with_ground_truth=True, calibration_path=RUNWAY_CALIBRATION)
    path = tmp_path_factory.mktemp("export") / "tracks.mcap"
    write_viewer_file(tracked, path, ignore_progress)
    return path


@pytest.fixture(scope="module")
def messages(viewer_file):
    return read_messages(viewer_file)


@pytest.fixture(scope="module")
def frames():
    return list(read(BAG))


def test_viewer_file_has_each_topic_for_every_frame(messages, frames):
    assert messages.keys() >= EXPECTED_TOPICS
    assert {len(topic_messages) for topic_messages in messages.values()} == {len(frames)}


def test_viewer_file_has_high_health_on_clean_frames(messages):
    assert all(0.5 < message.data <= 1 for message in messages["/health"][WARM_UP_FRAME_COUNT:])


def test_viewer_file_is_not_healthy_during_warm_up(messages):
    assert [message.data for message in messages["/health"][:WARM_UP_FRAME_COUNT]] == [0] * WARM_UP_FRAME_COUNT
    assert all(message.data for message in messages["/out_of_calibration"][:WARM_UP_FRAME_COUNT])


def test_viewer_file_aligns_overlays_with_images(messages, frames):
    images, overlays = messages["/image_raw/compressed"], messages["/overlay/ground_truth"]
    for frame, image, overlay in zip(frames, images, overlays, strict=True):
        assert Image.open(io.BytesIO(image.data)).size == frame.image.shape[1::-1]
        (lines,) = overlay.points
        stamps = (lines.timestamp, overlay.texts[0].timestamp, image.header.stamp)
        assert len({(stamp.sec, stamp.nanosec) for stamp in stamps}) == 1
        points = np.array([(point.x, point.y) for point in lines.points]).reshape(-1, 8, 2)
        np.testing.assert_allclose(np.hstack((points.min(axis=1), points.max(axis=1))), frame.truth.boxes)


def test_viewer_file_tracks_score_like_their_tracker(viewer_file):
    trackers = evaluate(viewer_file, tracks={"exported": "/tracks"}, fitted=RUNWAY_TUNED, designs=["naive"]).trackers
    assert trackers["exported"].hota == pytest.approx(trackers["tuned"].hota)


def test_track_command_writes_viewer_topics(sysuq):
    options = ("--model", RUNWAY_MODEL, "--fitted", RUNWAY_TUNED, "--calibration", RUNWAY_CALIBRATION)
    sysuq("track", BAG, *options, "--end", 1, "-o", "tracks.mcap")
    assert read_messages("tracks.mcap").keys() >= EXPECTED_TOPICS


def test_track_command_never_overwrites_mcap_file(sysuq, viewer_file):
    Path("tracks.mcap").write_bytes(viewer_file.read_bytes())
    sysuq("track", BAG, "-o", "tracks.mcap", "--overwrite", error="tracks.mcap")
    assert Path("tracks.mcap").read_bytes() == viewer_file.read_bytes()


def test_track_recording_reads_source_once(monkeypatch):
    paths = []
    open_source = loading.open_source
    monkeypatch.setattr(loading, "open_source", lambda path, *rest: paths.append(path) or open_source(path, *rest))
    tracked = track_recording(DatasetSettings(recordings=BAG), Tracker("naive"), with_ground_truth=True)
    assert paths == [BAG]
    assert len(tracked.ground_truth.boxes) > 0


def test_annotation_definitions_match_foxglove_schema():
    descriptors = FileDescriptorSet.FromString(ImageAnnotations.get_schema().data)
    reference_fields = {
        message_type.name: {field.name for field in message_type.field}
        for file in descriptors.file
        for message_type in file.message_type
    }
    for name, field_lines in FOXGLOVE_MSGS.items():
        assert {line.split()[1] for line in field_lines} == reference_fields[name]
