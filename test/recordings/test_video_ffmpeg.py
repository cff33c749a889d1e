"""Videos that FFmpeg's command line wrote, cut and remuxed give the frames that it shows."""

from pathlib import Path

import av
import numpy as np
import pytest
from support.ffmpeg import FRAME_COUNT, FRAME_RATE_HZ, PATTERN, decode_with_ffmpeg, requires_ffmpeg, run_ffmpeg

from sysuq_ros import InputError
from sysuq_ros.recordings.reader import open_source

pytestmark = requires_ffmpeg

X265 = "-c:v libx265 -preset ultrafast -x265-params log-level=0:pools=none:frame-threads=1:keyint=15"
ENCODINGS = {
    "h264.mp4": "-c:v libx264 -g 15 -bf 3",
    "h264_open_gop.mp4": "-c:v libx264 -x264-params keyint=15:open-gop=1:b-adapt=0:repeat-headers=1",
    "h264_intra_refresh.mp4": "-c:v libx264 -x264-params keyint=15:intra-refresh=1:bframes=0:repeat-headers=1",
    "h264_interlaced.ts": "-c:v libx264 -g 15 -flags +ildct+ilme",
    "h264_10_bit.mkv": "-c:v libx264 -pix_fmt yuv420p10le",
    "h264_444_odd_size.mov": "-vf format=yuv444p,crop=95:63 -c:v libx264",
    "h264_bt709.mp4": "-c:v libx264 -colorspace bt709",
    "h264_full_range.mp4": "-c:v libx264 -pix_fmt yuvj420p",
    "h264_grey.mkv": "-c:v libx264 -pix_fmt gray",
    "h264_with_longer_audio.mkv": "-f lavfi -i sine=duration=9:sample_rate=8000 -c:v libx264 -c:a aac",
    "h264_fragmented.mp4": "-c:v libx264 -g 15 -movflags frag_keyframe+empty_moov",
    "h264.m2ts": "-c:v libx264 -g 15",
    "h264_clock_wraps.ts": "-c:v libx264 -g 15 -output_ts_offset 95440",
    "h264.avi": "-c:v libx264 -g 15",
    "hevc.mp4": X265,
    "mpeg2.ts": "-c:v mpeg2video -g 15 -bf 2",
    "mpeg4.mp4": "-c:v mpeg4 -g 15 -bf 2 -bsf:v dump_extra",
    "mpeg4.avi": "-c:v mpeg4 -g 15",
    "mjpeg.avi": "-c:v mjpeg",
    "vp9.webm": "-c:v libvpx-vp9 -g 15 -cpu-used 8",
    "av1.mkv": "-c:v libaom-av1 -g 15 -cpu-used 8 -usage realtime",
    "prores.mov": "-c:v prores",
    "ffv1.mkv": "-c:v ffv1",
}
CUT_SOURCES = ("h264.mp4", "h264_open_gop.mp4", "h264_intra_refresh.mp4", "hevc.mp4", "mpeg2.ts", "mpeg4.mp4")


@pytest.fixture(scope="module")
def encode(tmp_path_factory):
    """A function that returns the path of one of ENCODINGS, which it writes once."""
    directory = tmp_path_factory.mktemp("videos")

    def encode_video(filename):
        if not (directory / filename).exists():
            run_ffmpeg(f"{PATTERN} {ENCODINGS[filename]} -threads 1 {directory / filename}")
        return directory / filename

    return encode_video


def assert_matches_ffmpeg(path, expected=None):
    """Compare every frame, read in sequence and by seeking, and return the frames' times in seconds."""
    expected = decode_with_ffmpeg(path) if expected is None else expected
    source = open_source(Path(path))
    stamps_ns = source.images.get_stamps_ns()
    actual = np.array([image.decode() for _, image in source.images.read()])
    assert actual.shape == expected.shape
    # Versions of libswscale round differently. Consecutive frames of the pattern differ by more than 3 levels.
    assert np.abs(actual.astype(int) - expected).mean(axis=(1, 2, 3)).max() < 1
    for indices in ([len(actual) - 1], list(range(2, len(actual), 17))):
        selected = [image.decode() for image in source.images.read_selected(stamps_ns, indices)]
        np.testing.assert_array_equal(selected, actual[indices])
    assert source.collect_warnings() == []
    return stamps_ns / 1e9


@pytest.mark.parametrize("filename", ENCODINGS)
def test_encoded_video_matches_ffmpeg(encode, filename):
    times_s = assert_matches_ffmpeg(encode(filename))
    np.testing.assert_allclose(times_s, np.arange(FRAME_COUNT) / FRAME_RATE_HZ, atol=1e-6)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize("filename", CUT_SOURCES)
def test_video_cut_without_encoding_matches_ffmpeg(encode, filename, suffix):
    run_ffmpeg(f"-ss 2.3 -i {encode(filename)} -c copy cut{suffix}")
    assert_matches_ffmpeg(f"cut{suffix}")


@pytest.mark.parametrize("filename", ["h264.mp4", "hevc.mp4", "mpeg2.ts"])
def test_video_segments_match_ffmpeg(encode, filename):
    run_ffmpeg(f"-i {encode(filename)} -c copy -f segment -segment_time 2 -reset_timestamps 1 part%d.mp4")
    assert_matches_ffmpeg("part1.mp4")


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_video_that_starts_between_keyframes_matches_ffmpeg(encode, suffix):
    run_ffmpeg(f"-i {encode('h264.mp4')} -ss 0.6 -c copy -copyinkf cut{suffix}")
    assert len(assert_matches_ffmpeg(f"cut{suffix}")) == FRAME_COUNT - 15


def test_vp8_with_hidden_reference_frames_matches_ffmpeg():
    for pass_number in (1, 2):
        run_ffmpeg(f"{PATTERN} -c:v libvpx -auto-alt-ref 1 -lag-in-frames 16 -b:v 100k -pass {pass_number} a.webm")
    with av.open("a.webm") as container:
        assert sum(packet.size > 0 for packet in container.demux()) > FRAME_COUNT
    assert len(assert_matches_ffmpeg("a.webm")) == FRAME_COUNT


def test_video_remuxed_from_raw_stream_matches_ffmpeg(encode):
    run_ffmpeg(f"-i {encode('h264.mp4')} -c copy raw.h264")
    run_ffmpeg(f"-r {FRAME_RATE_HZ} -i raw.h264 -c copy a.mp4")  # the timestamps are in decoding order
    assert_matches_ffmpeg("a.mp4")


def test_concatenated_transport_streams_continue_in_time(encode):
    Path("a.ts").write_bytes(encode("h264_interlaced.ts").read_bytes() * 2)
    np.testing.assert_allclose(assert_matches_ffmpeg("a.ts"), np.arange(2 * FRAME_COUNT) / FRAME_RATE_HZ, atol=1e-6)


def test_video_with_changing_size_is_scaled_to_first_frame():
    parts = [run_ffmpeg(f"{PATTERN} -t 1 -vf scale={size} -c:v libx264 -f mpegts -") for size in ("96:64", "48:32")]
    Path("a.ts").write_bytes(b"".join(parts))
    assert_matches_ffmpeg("a.ts")


def test_video_with_several_streams_uses_ffmpeg_selection():
    run_ffmpeg(f"{PATTERN} -map 0 -map 0 -filter:v:0 scale=48:32 -c:v libx264 a.ts")
    assert_matches_ffmpeg("a.ts")


def test_matroska_cut_to_pipe_matches_ffmpeg(encode):
    Path("a.mkv").write_bytes(run_ffmpeg(f"-ss 3 -i {encode('ffv1.mkv')} -c copy -f matroska -"))
    assert_matches_ffmpeg("a.mkv")


def test_video_with_long_last_frame_is_complete(encode):
    run_ffmpeg(f"-i {encode('h264_intra_refresh.mp4')} -c copy -bsf:v setts=duration=DURATION*(1+9*eq(N\\\\,59)) a.mp4")
    with av.open("a.mp4") as container:
        assert container.duration > 6.5e6
    assert len(assert_matches_ffmpeg("a.mp4")) == FRAME_COUNT


def write_display_matrix(source_path, a, b, c, d):
    data = bytearray(source_path.read_bytes())
    offset = data.index(b"tkhd") + 44
    data[offset : offset + 20] = (np.array([a, b, 0, c, d]) * (1 << 16)).astype(">i4").tobytes()
    Path("a.mp4").write_bytes(data)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("first", "second"), [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_display_matrix_matches_ffmpeg(encode, is_transposed, first, second):
    write_display_matrix(encode("h264.mp4"), *((0, first, second, 0) if is_transposed else (first, 0, 0, second)))
    assert_matches_ffmpeg("a.mp4")


def test_oblique_display_matrix_is_rejected(encode):
    write_display_matrix(encode("h264.mp4"), 0.707, 0.707, -0.707, 0.707)
    with pytest.raises(InputError, match="rotation of -45 degrees"):
        open_source(Path("a.mp4")).images.get_stamps_ns()


def test_rotation_in_bitstream_applies_to_every_frame(encode):
    upright = decode_with_ffmpeg(encode("h264.mp4"))
    run_ffmpeg(f"-i {encode('h264.mp4')} -c copy -bsf:v h264_metadata=display_orientation=insert:rotate=90 a.mp4")
    assert_matches_ffmpeg("a.mp4", np.rot90(upright, axes=(1, 2)))


@pytest.mark.parametrize("filename", ["h264_with_longer_audio.mkv", "vp9.webm", "mpeg4.avi", "h264.avi"])
def test_truncated_video_is_rejected(encode, filename):
    data = encode(filename).read_bytes()
    Path(filename).write_bytes(data[: len(data) // 2])
    with pytest.raises(InputError, match="truncated"):
        open_source(Path(filename)).images.get_stamps_ns()
