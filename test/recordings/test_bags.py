"""Reading, synchronizing and writing ROS bags."""

import json
import sqlite3
import struct
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import yaml
from rosbags.highlevel import AnyReader
from rosbags.typesys import get_types_from_msg
from support import bags
from support.scenes import write_squares_scene, write_street_scene

from sysuq_ros import InputError, evaluate
from sysuq_ros.messages.definitions import COMPRESSED_IMAGE, DETECTIONS, IMAGE
from sysuq_ros.recordings.bag_reader import IMAGE_TYPES, open_image_topic
from sysuq_ros.recordings.bag_storage import Bag
from sysuq_ros.recordings.bag_writer import encode_source_topics, write_bag
from sysuq_ros.recordings.reader import describe_recording, open_source
from sysuq_ros.recordings.source import ReaderSettings

STAMPS_NS = bags.make_stamps_ns(20)
DETECTIONS_TOPIC = bags.make_static_object_topic(STAMPS_NS)
TRUTH_TOPIC = bags.make_static_object_topic(STAMPS_NS, track_id="7")

FOXGLOVE_VIDEO = "foxglove_msgs/msg/CompressedVideo"
FFMPEG_PACKET = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
PACKET_DEFINITIONS = {
    FOXGLOVE_VIDEO: "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format",
    FFMPEG_PACKET: "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\n"
    "uint64 pts\nuint8 flags\nbool is_bigendian\nuint8[] data",
}


def evaluate_topics(topics, layout="humble", mcap=False, **options):
    return evaluate(bags.write_bag(Path("bag"), topics, layout, mcap), designs=["naive"], **options)


@pytest.fixture(scope="module")
def third_party_bags(data_directory):
    """The path and the expected topics of each bag, by name."""
    entries = json.loads((data_directory / "bags/expected.json").read_text())
    return {name: (data_directory / "bags" / entry["open"], entry["topics"]) for name, entry in entries.items()}


def test_info_counts_messages_of_third_party_bags(sysuq, third_party_bags):
    for name, (path, expected_topics) in third_party_bags.items():
        assert json.loads(sysuq("info", path, "--json").out) == {"topics": expected_topics}, name


@pytest.mark.parametrize(
    "name",
    [
        "mcap_compressed_images",
        "mcap_ros1_profile",
        "ros1_compressed_depth",
        "ros1_compressed_images",
        "ros1_raw_images",
        "sqlite3_images",
    ],
)
def test_image_topic_decodes_third_party_images(third_party_bags, name):
    bag = Bag(third_party_bags[name][0])
    images = [
        image.decode()
        for topic in bag.list_topics(IMAGE_TYPES)
        for _, image in open_image_topic(bag, topic, ReaderSettings()).read()
    ]
    assert len(images) >= (1 if "depth" in name else 3)
    assert all(image.ndim == 3 and image.dtype == np.uint8 for image in images)


def get_frame_colour(frame_index):
    return 10 * frame_index, 200, 30


def encode_packets(encoder):
    """Yield 20 packets with a keyframe at 10. B-frames make their order differ from the presentation order."""
    codec = av.CodecContext.create(encoder, "w")
    codec.width, codec.height, codec.pix_fmt, codec.time_base = 64, 64, "yuv420p", Fraction(1, 10)
    codec.options = {
        f"{encoder[3:]}-params": "keyint=10:min-keyint=10:scenecut=0:bframes=2:open-gop=0:"
        "repeat-headers=1:log-level=0:qp=5"
    }
    for frame_index in range(20):
        frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), get_frame_colour(frame_index), np.uint8), "rgb24")
        frame.pts = frame_index
        yield from codec.encode(frame)
    yield from codec.encode()


def open_packet_bag(message_type, encoder, packet_format, first_packet=0):
    for name, definition in PACKET_DEFINITIONS.items():
        bags.get_layout_typestore("humble").register(get_types_from_msg(definition, name))
    messages = [
        bags.serialize_message(
            "humble",
            message_type,
            STAMPS_NS[packet.pts],
            timestamp=dict(zip(("sec", "nanosec"), divmod(STAMPS_NS[packet.pts], 10**9), strict=True)),
            format=packet_format,
            encoding=encoder,
            data=np.frombuffer(bytes(packet), np.uint8),
        )
        for packet in encode_packets(encoder)
    ]
    path = bags.write_bag(Path("bag"), {"/camera": (message_type, messages[first_packet:])})
    return open_source(path, require_images=True)


def assert_frames_match_stamps(source, expected_stamps_ns):
    pixel_by_stamp = {stamp_ns: image.decode()[32, 32] for stamp_ns, image in source.images.read()}
    assert list(pixel_by_stamp) == expected_stamps_ns
    for stamp_ns, pixel in pixel_by_stamp.items():
        np.testing.assert_allclose(pixel.astype(int), get_frame_colour(STAMPS_NS.index(stamp_ns)), atol=4)


@pytest.mark.parametrize("message_type", [FOXGLOVE_VIDEO, FFMPEG_PACKET, COMPRESSED_IMAGE])
@pytest.mark.parametrize(("encoder", "packet_format"), [("libx264", "h264"), ("libx265", "h265")])
def test_video_packets_keep_their_stamps(message_type, encoder, packet_format):
    source = open_packet_bag(message_type, encoder, packet_format)
    assert_frames_match_stamps(source, STAMPS_NS)
    assert source.collect_warnings() == []


def open_planar_packet_bag(message_type, encoder, encoding, planes, options):
    """Return the first image of a bag whose packets encode the YUV 4:2:0 `planes`."""
    codec = av.CodecContext.create(encoder, "w")
    codec.width, codec.height, codec.pix_fmt, codec.time_base = 40, 64, "yuv420p", Fraction(1, 10)
    codec.options = options
    for name, definition in PACKET_DEFINITIONS.items():
        bags.get_layout_typestore("humble").register(get_types_from_msg(definition, name))
    (packet,) = [*codec.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")), *codec.encode()]
    fields = {"format": encoding, "encoding": encoding, "data": np.frombuffer(bytes(packet), np.uint8)}
    message = bags.serialize_message("humble", message_type, STAMPS_NS[0], **fields)
    path = bags.write_bag(Path("bag"), {"/camera": (message_type, [message])})
    return next(open_source(path, require_images=True).images.read())[1].decode()


@pytest.mark.parametrize(
    ("encoding", "luma_tile", "expected"),
    [
        ("mono8", [[250, 250], [250, 250]], (250, 250, 250)),
        ("bayer_rggb8", [[250, 100], [100, 5]], (250, 100, 5)),
        ("bayer_gbrg8", [[100, 5], [250, 100]], (250, 100, 5)),
    ],
)
def test_single_channel_ffmpeg_packet_is_read_from_luma_plane(encoding, luma_tile, expected):
    planes = np.zeros((96, 40), np.uint8)
    planes[:64] = np.tile(luma_tile, (32, 20))
    image = open_planar_packet_bag(FFMPEG_PACKET, "libx264", f"h264;yuv420p;{encoding};bgr8", planes, {"qp": "0"})
    assert image.shape == (64, 40, 3)
    assert (image == expected).all()


@pytest.mark.parametrize(
    ("message_type", "encoder", "encoding"),
    [(FFMPEG_PACKET, "libx264", "h264;yuv420p;bgr8;mono8"), (FOXGLOVE_VIDEO, "libvpx-vp9", "vp9")],
)
def test_colour_packet_is_converted_from_limited_range(message_type, encoder, encoding):
    planes = np.full((96, 40), 128, np.uint8)
    planes[:64] = 235
    assert open_planar_packet_bag(message_type, encoder, encoding, planes, {}).min() >= 252


@pytest.mark.parametrize("message_type", [FOXGLOVE_VIDEO, FFMPEG_PACKET, COMPRESSED_IMAGE])
def test_video_packets_before_first_keyframe_are_dropped_with_warning(message_type):
    source = open_packet_bag(message_type, "libx264", "h264", first_packet=3)
    assert_frames_match_stamps(source, STAMPS_NS[10:])
    (warning,) = source.collect_warnings()
    assert warning.startswith("7 ") and "/camera" in warning


@pytest.mark.parametrize(("layout", "mcap"), [("humble", False), ("humble", True), ("galactic", True), ("foxy", False)])
def test_synchronization_matches_topics_by_header_stamp(layout, mcap):
    def make_moving_object_topic(stamps_ns, track_id):
        boxes = [((50 + (stamp_ns - STAMPS_NS[0]) / 2e7, 50, 20, 20), {"car": 1}, track_id) for stamp_ns in stamps_ns]
        messages = zip(stamps_ns, boxes, strict=True)
        return DETECTIONS, [bags.serialize_detections(stamp_ns, [box], layout) for stamp_ns, box in messages]

    topics = {
        "/front/boxes": make_moving_object_topic([STAMPS_NS[1], STAMPS_NS[0], *STAMPS_NS[2:]], ""),
        "/ground_truth": make_moving_object_topic([stamp_ns + 10**6 for stamp_ns in STAMPS_NS[5::2]], "a"),
    }
    results = evaluate_topics(topics, layout, mcap)
    assert (results.recordings[0].frames, results.recordings[0].labelled_frames) == (20, 8)
    assert results.trackers["naive"].mota == 1
    assert results.trackers["naive"].motp < 0.02


def test_labelled_frames_without_messages_count_as_misses(capfd):
    topics = {"/detections": bags.make_static_object_topic(STAMPS_NS[:5]), "/ground_truth": TRUTH_TOPIC}
    results = evaluate_topics(topics)
    assert results.detector.recall == 0.25
    results.print_summary()
    assert "15 of 20" in " ".join(capfd.readouterr().out.split())


def test_looped_bag_counts_one_pass():
    stamps_ns = [*STAMPS_NS[:3], 0, STAMPS_NS[2], *STAMPS_NS[3:], *STAMPS_NS]
    topics = {
        "/detections": bags.make_static_object_topic(stamps_ns),
        "/ground_truth": bags.make_static_object_topic(STAMPS_NS * 2, track_id="1"),
    }
    (recording,) = evaluate_topics(topics).recordings
    assert (recording.frames, recording.objects) == (20, 20)
    assert all(cause in " ".join(recording.notes) for cause in ("no stamp", "duplicate stamp", "pass 1 of 2"))


@pytest.mark.parametrize(
    ("topics", "expected_error"),
    [
        pytest.param({"/a": DETECTIONS_TOPIC, "/b": DETECTIONS_TOPIC}, r"\(/a, /b\).*`detections=`", id="ambiguous"),
        pytest.param({}, "bag.*Detection2DArray", id="missing"),
        pytest.param(
            {"/detections": bags.make_static_object_topic(bags.make_stamps_ns(9, start_ns=5))},
            "header.stamp on /ground_truth",
            id="other_clock",
        ),
        pytest.param(
            {"/detections": bags.make_static_object_topic([0] * 20)},
            "header.stamp on /detections.*zero",
            id="unstamped",
        ),
        pytest.param({"/detections": bags.make_static_object_topic(STAMPS_NS, "auto")}, "class_map=", id="other_class"),
        pytest.param({"/detections": (DETECTIONS, [b"\0\1\0\0data"])}, "/detections.*Detection2DArray", id="malformed"),
    ],
)
def test_evaluate_rejects_unusable_detections(topics, expected_error):
    with pytest.raises(InputError, match=expected_error):
        evaluate_topics(topics | {"/ground_truth": TRUTH_TOPIC})


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (("evaluate", "bag", "--ground-truth", "lables"), "Detection2DArray topic 'lables'"),
        (("frames", "bag", "frames", "--images", "camera"), "Image or CompressedImage topic 'camera'"),
    ],
)
def test_reader_rejects_missing_topic(sysuq, arguments, expected_error):
    bags.write_bag(Path("bag"), {"/boxes": DETECTIONS_TOPIC, "/labels": TRUTH_TOPIC})
    sysuq(*arguments, error=expected_error)


def test_reader_takes_tracks_from_topic():
    tracks_topic = bags.make_static_object_topic(STAMPS_NS[:15], track_id="x")
    topics = {"/boxes": DETECTIONS_TOPIC, "/labels": TRUTH_TOPIC, "/external": tracks_topic}
    results = evaluate_topics(topics, ground_truth="labels", tracks={"custom": "/external"})
    assert results.trackers["custom"].miss_rate == 0.25


def test_reader_does_not_guess_ground_truth_topic(sysuq):
    results = evaluate_topics({"/detections": DETECTIONS_TOPIC, "/labels": TRUTH_TOPIC})
    assert (results.labelled, results.verdict) == (False, None)
    sysuq("evaluate", "bag", "--require", "recall>0.5", error="ground truth")


@pytest.fixture(params=["sqlite3", "mcap"])
def truncated_bag_file(request):
    """The only file in the directory bag/, with three quarters of the bytes of 40 images."""
    noise = np.random.default_rng(0).integers(0, 255, (200, 200, 3), np.uint8)
    messages = [bags.serialize_image(stamp_ns, noise) for stamp_ns in bags.make_stamps_ns(40)]
    directory = bags.write_bag(Path("bag"), {"/image": (IMAGE, messages)}, mcap=request.param == "mcap")
    (directory / "metadata.yaml").unlink()
    (file,) = directory.iterdir()
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    return file


def test_truncated_bag_is_rejected(sysuq, truncated_bag_file):
    original_bytes = truncated_bag_file.read_bytes()
    sysuq("info", "bag", error="--salvage")
    assert truncated_bag_file.read_bytes() == original_bytes


def test_truncated_bag_is_salvaged_without_modification(sysuq, truncated_bag_file):
    original_bytes = truncated_bag_file.read_bytes()
    output = sysuq("info", "bag", "--json", "--salvage")
    assert 20 <= json.loads(output.out)["topics"]["/image"]["count"] < 40
    assert "truncated" in output.err
    assert list(Path("bag").iterdir()) == [truncated_bag_file]
    assert truncated_bag_file.read_bytes() == original_bytes


def test_ros1_bag_without_index_requires_salvage(sysuq):
    topics = {"/boxes": bags.make_static_object_topic(STAMPS_NS, 3, layout="noetic")}
    path = bags.write_bag(Path("a.bag"), topics, "noetic")
    data = path.read_bytes()
    offset = data.index(b"index_pos=") + 10
    (index_position,) = struct.unpack_from("<Q", data, offset)
    path.write_bytes(data[:offset] + bytes(8) + data[offset + 8 : index_position - 2000])
    sysuq("info", path, error="--salvage")
    assert 12 < int(sysuq("info", path, "--salvage").out.split()[-2]) < 20


def test_bag_with_fewer_messages_than_declared_is_rejected():
    path = bags.write_bag(Path("bag"), {"/detections": DETECTIONS_TOPIC})
    with closing(sqlite3.connect(path / "bag.db3")) as database, database:
        database.execute("DELETE FROM messages WHERE id > 15")
    with pytest.raises(InputError, match=r"\b20\b.*/detections.*\b15\b"):
        describe_recording(path)


@pytest.fixture(scope="module")
def converted_scene(tmp_path_factory):
    """A MOTChallenge sequence, and the bag that was written from it."""
    directory = tmp_path_factory.mktemp("converted")
    scene = write_street_scene(directory / "scene")
    write_bag(directory / "bag", encode_source_topics(open_source(scene)))
    return scene, directory / "bag"


def test_written_bag_has_humble_metadata(converted_scene):
    _, bag = converted_scene
    metadata = yaml.safe_load((bag / "metadata.yaml").read_text())["rosbag2_bagfile_information"]
    assert (metadata["version"], metadata["storage_identifier"]) == (8, "sqlite3")
    topics = metadata["topics_with_message_count"]
    assert [type(topic["topic_metadata"]["offered_qos_profiles"]) for topic in topics] == [str, str]


def test_written_bag_deserializes_with_rosbags(converted_scene):
    scene, bag = converted_scene
    with AnyReader([bag]) as reader:
        box_count = sum(len(reader.deserialize(data, topic.msgtype).detections) for topic, _, data in reader.messages())
    assert box_count == sum(len((scene / name / f"{name}.txt").read_text().splitlines()) for name in ("gt", "det"))


def test_written_bag_has_topics_of_its_source(converted_scene):
    scene, bag = converted_scene
    assert describe_recording(bag) == describe_recording(scene)


def test_convert_rejects_existing_output(sysuq, converted_scene):
    scene, bag = converted_scene
    sysuq("convert", scene, bag, error=f"{bag} exists")


def test_convert_preserves_images(sysuq):
    scene = write_squares_scene("scene")
    sysuq("convert", scene, "bag")
    pairs = zip(open_source(Path("bag")).images.read(), open_source(scene).images.read(), strict=True)
    for (stamp_ns, image), (expected_stamp_ns, expected_image) in pairs:
        assert stamp_ns == expected_stamp_ns
        assert np.array_equal(image.decode(), expected_image.decode())
