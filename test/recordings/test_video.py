"""Video files as recordings."""

from contextlib import suppress
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from support.videos import corrupt_frame, write_video

from sysuq_ros.recordings.reader import open_source
from sysuq_ros.recordings.video import open_video

GREY_LEVELS = list(range(20, 220, 5))
GREY_IMAGES = [np.full((64, 128, 3), level, np.uint8) for level in GREY_LEVELS]
NOISE_IMAGES = np.random.default_rng(0).integers(256, size=(60, 64, 128, 3), dtype=np.uint8)
SINGLE_SLICE_OPTIONS = {"x264-params": "sliced-threads=0"}


def read_video(path):
    """Return the time in seconds and the pixels of each frame."""
    stream = open_source(path).images
    stamps_ns, images = zip(*stream.read(), strict=True)
    assert list(stamps_ns) == stream.get_stamps_ns().tolist()
    return np.array(stamps_ns) / 1e9, [image.decode() for image in images]


@pytest.mark.parametrize("filename", ["a.mp4", "a.MKV", "a.mov", "a.avi"])
def test_video_preserves_variable_frame_times(filename):
    indices = np.arange(len(GREY_IMAGES))
    expected_times_s = indices / 10 + 0.5 * (indices >= 25)  # the camera stalls once
    codec = "ffv1" if filename == "a.avi" else "libx264"
    times_s, images = read_video(write_video(Path(filename), GREY_IMAGES, expected_times_s, codec))
    np.testing.assert_allclose(times_s, expected_times_s, atol=1e-3)
    np.testing.assert_allclose([image.mean() for image in images], GREY_LEVELS, atol=2.4)


@pytest.mark.parametrize("repeated_indices", [[5], [5, 6, 20], [39]])
def test_video_keeps_frames_with_repeated_timestamp(repeated_indices):
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("mjpeg", 10, width=128, height=64, pix_fmt="yuvj420p")
        for index, image in enumerate(GREY_IMAGES):
            (packet,) = stream.encode(av.VideoFrame.from_ndarray(image, "rgb24"))
            packet.pts = packet.dts = max(set(range(index + 1)) - set(repeated_indices))
            container.mux(packet)
    times_s, images = read_video(Path("a.mkv"))
    np.testing.assert_allclose(times_s, np.arange(len(GREY_IMAGES)) / 10)
    np.testing.assert_allclose([image.mean() for image in images], GREY_LEVELS, atol=2.4)
    assert f"{len(repeated_indices)} frames of a.mkv repeat" in get_only_warning(Path("a.mkv"))


def get_only_warning(path):
    images = open_source(path).images
    images.get_stamps_ns()
    (warning,) = images.collect_warnings()
    return warning


def test_video_matches_opencv(data_directory):
    path = data_directory / "footage/clean/highway_b.mp4"
    reference = cv2.VideoCapture(str(path))
    for time_s, image in zip(*read_video(path), strict=True):
        assert cv2.absdiff(cv2.cvtColor(reference.read()[1], cv2.COLOR_BGR2RGB), image).mean() < 1.5
        assert time_s == pytest.approx(reference.get(cv2.CAP_PROP_POS_MSEC) / 1000)
    assert not reference.grab()


def test_video_accepts_non_utf8_metadata():
    path = write_video(Path("a.mp4"), GREY_IMAGES[:3])
    data = path.read_bytes()
    assert b"VideoHandler" in data
    path.write_bytes(data.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert len(read_video(path)[1]) == 3


def test_video_rotation_matches_opencv():
    image = GREY_IMAGES[0].copy()
    image[:16, :16] = 255
    path = write_video(Path("a.mp4"), [image] * 3)
    data = bytearray(path.read_bytes())
    matrix_offset = data.index(b"tkhd") + 44
    data[matrix_offset : matrix_offset + 20] = np.array([0, 1 << 16, 0, -1 << 16, 0], ">i4").tobytes()
    path.write_bytes(data)
    reference = cv2.VideoCapture(str(path))
    reference.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # off by default in OpenCV 4.11
    expected = reference.read()[1]
    assert expected.shape == (128, 64, 3)
    np.testing.assert_allclose(read_video(path)[1][0], expected, atol=4)


@pytest.mark.parametrize(("filename", "codec"), [("a.mkv", "libx264"), ("a.avi", "mpeg4"), ("a.mp4", "libx264")])
def test_truncated_video_requires_salvage(sysuq, filename, codec):
    path = write_video(Path(filename), NOISE_IMAGES, codec=codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    sysuq("frames", path, "out", error="--salvage")
    assert "truncated" in sysuq("frames", path, "out", "--salvage").err
    assert 5 < len(list(Path("out").glob("*.png"))) < 40


def test_video_with_corrupt_frame_requires_salvage(sysuq):
    path = write_video(Path("a.mp4"), NOISE_IMAGES, bf="0", **SINGLE_SLICE_OPTIONS)
    corrupt_frame(path, 25)
    sysuq("frames", path, "out", error="25 of 60")
    sysuq("frames", path, "out", "--salvage")
    assert len(list(Path("out").glob("*.png"))) == 25


def test_decoding_stops_at_first_concealed_frame():
    rng = np.random.default_rng(0)
    texture = rng.integers(128, size=(64, 128, 3), dtype=np.uint8)
    images = [np.roll(texture, shift, 1) + rng.integers(20, size=texture.shape, dtype=np.uint8) for shift in range(60)]
    intact_bytes = write_video(Path("intact.mp4"), images, **SINGLE_SLICE_OPTIONS).read_bytes()
    path = Path("corrupt.mp4")
    concealed_count = 0
    for packet_index in range(10, 50):
        path.write_bytes(intact_bytes)
        corrupt_frame(path, packet_index)
        with av.open(str(path)) as container, suppress(av.FFmpegError):
            container.streams.video[0].codec_context.thread_count = 1
            first_corrupt = next((index for index, frame in enumerate(container.decode()) if frame.is_corrupt), None)
            if first_corrupt is not None:
                concealed_count += 1
                assert len(list(open_video(path, salvage=True).read())) == first_corrupt
    assert concealed_count > 20


@pytest.mark.parametrize("filename", ["a.mp4", "a.ts"])
@pytest.mark.parametrize(
    "content",
    [
        "",
        "not a video",
        "ffconcat version 1.0\nfile real.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_video_rejects_other_content(sysuq, filename, content):
    write_video(Path("real.ts"), GREY_IMAGES[:3])
    Path(filename).write_text(content)
    sysuq("info", filename, error=f"{filename} is not a complete MP4")


def test_seeking_matches_sequential_read_in_real_video(data_directory):
    stream = open_source(data_directory / "footage/clean/highway_a.mp4").images
    stamps_ns = stream.get_stamps_ns()
    indices = [0, 3, 330, 331, 479]
    expected = [image.decode() for index, image in enumerate(stream.read_aligned(stamps_ns)) if index in indices]
    assert np.array_equal([image.decode() for image in stream.read_selected(stamps_ns, indices)], expected)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("parameters", ["keyint=1", "keyint=4:bframes=3:open-gop=1", "keyint=45:bframes=3"])
def test_seeking_matches_sequential_read_for_any_keyframe_interval(suffix, parameters):
    path = Path(f"video{suffix}")
    with av.open(path, "w") as container:
        encoder = container.add_stream("libx264", 10, options={"x264-params": f"{parameters}:scenecut=0"})
        encoder.codec_context.width = encoder.codec_context.height = 32
        for level in range(200):
            container.mux(encoder.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), level, np.uint8), "rgb24")))
        container.mux(encoder.encode())
    stream = open_source(path, require_images=True).images
    stamps_ns = stream.get_stamps_ns()
    expected = np.array([image.decode() for image in stream.read_aligned(stamps_ns)])
    rng = np.random.default_rng(0)
    for _ in range(20):
        indices = np.sort(rng.choice(200, 6, replace=False)).tolist()
        assert np.array_equal([image.decode() for image in stream.read_selected(stamps_ns, indices)], expected[indices])
