from dataclasses import replace

import cv2
import numpy as np
import pytest
from support import bags

from sysuq_ros import InputError
from sysuq_ros.messages.definitions import COMPRESSED_IMAGE, IMAGE
from sysuq_ros.messages.images import LazyImage, decode_compressed_image, decode_image, encode_image

RGB = np.full((6, 8, 3), (200, 100, 30), np.uint8)
ALPHA = np.full((6, 8, 1), 9, np.uint8)
Y, U, V = 121, 82, 177  # that colour by BT.601


def make_mosaic(pattern):
    return np.tile(np.array([RGB[0, 0, "rgb".index(colour)] for colour in pattern]).reshape(2, 2), (3, 4))


def make_packed_yuv(*samples):
    return np.tile(np.array(samples, np.uint8).reshape(2, 2), (6, 4, 1))


PIXELS_BY_ENCODING = {
    "rgb8": RGB,
    "bgr8": RGB[..., ::-1],
    "rgba8": np.dstack((RGB, ALPHA)),
    "bgra8": np.dstack((RGB[..., ::-1], ALPHA)),
    "bgr16": RGB[..., ::-1].astype("<u2") * 256 + 7,
    "yuv422": make_packed_yuv(U, Y, V, Y),
    "yuv422_yuy2": make_packed_yuv(Y, U, Y, V),
    **{f"bayer_{pattern}8": make_mosaic(pattern) for pattern in ("rggb", "bggr", "gbrg", "grbg")},
}


@pytest.mark.parametrize("encoding", PIXELS_BY_ENCODING)
@pytest.mark.parametrize("options", [{}, {"padding": 5}, {"step": 0}, {"layout": "noetic"}, {"little_endian": False}])
def test_decode_image_converts_every_encoding_to_rgb(encoding, options):
    stamp, image = decode_image(
        bags.serialize_image(12, PIXELS_BY_ENCODING[encoding], encoding, **options), "layout" in options
    )
    assert stamp == 12
    np.testing.assert_allclose(image.decode().astype(int), RGB, atol=2 if "yuv" in encoding else 0)


@pytest.mark.parametrize("order", "<>")
def test_decode_image_respects_sample_byte_order(order):
    message = bags.serialize_image(1, np.full((2, 3), 0x8001, f"{order}u2"), "mono16", is_bigendian=int(order == ">"))
    assert np.array_equal(decode_image(message)[1].decode(), np.full((2, 3, 3), 0x80))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"encoding": "32FC1"}, "32FC1"), ({"height": 7}, "8 x 7"), ({"step": 3}, "step 3")],
)
def test_decode_image_rejects_invalid_message(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        decode_image(bags.serialize_image(1, RGB, **options))[1].decode()


@pytest.mark.parametrize("encoding", PIXELS_BY_ENCODING)
def test_encode_image_preserves_encoding(encoding):
    message = bags.get_layout_typestore("humble").deserialize_cdr(
        encode_image(1, "", LazyImage(lambda: RGB, encoding=encoding)), IMAGE
    )
    expected = np.ascontiguousarray(PIXELS_BY_ENCODING[encoding])
    actual = message.data.view(expected.dtype).reshape(expected.shape)
    assert (message.encoding, message.step) == (encoding, expected[0].nbytes)
    colour_channels = np.s_[..., :3] if expected.ndim == 3 else np.s_[:]
    np.testing.assert_allclose(
        actual[colour_channels].astype(int), expected[colour_channels], atol=256 if "16" in encoding else 1
    )


@pytest.mark.parametrize(("encoding", "chroma"), [("nv12", (U, V)), ("nv21", (V, U))])
def test_decode_image_reads_planar_yuv_with_trailing_bytes(encoding, chroma):
    planes = np.vstack((np.full((6, 8), Y), np.tile(chroma, (3, 4)), np.zeros((1, 8)))).astype(np.uint8)
    np.testing.assert_allclose(
        decode_image(bags.serialize_image(1, planes, encoding, height=6))[1].decode().astype(int), RGB, atol=2
    )


def test_decode_compressed_image_demosaics_bayer():
    file_bytes = cv2.imencode(".png", make_mosaic("grbg"))[1].ravel()
    message = bags.serialize_message(
        "humble", COMPRESSED_IMAGE, 1, format="bayer_grbg8; png compressed ", data=file_bytes
    )
    assert np.array_equal(decode_compressed_image(message)[1].decode(), RGB)


@pytest.mark.parametrize(
    ("format_name", "suffix", "order"),
    [
        ("rgb8; tiff compressed ", ".tif", 1),  # image_transport writes the array as it is
        ("bgr8; tiff compressed ", ".tif", -1),
        ("png", ".png", -1),
        ("rgb8; png compressed bgr8", ".png", -1),
        ("rgb8; png compressed rgb8", ".png", 1),
        ("bayer_rggb8; png compressed bgr8", ".png", -1),  # demosaiced already
    ],
)
def test_decode_compressed_image_restores_channel_order(format_name, suffix, order):
    rgb = np.random.default_rng(0).integers(0, 255, (4, 6, 3), np.uint8)
    data = cv2.imencode(suffix, np.ascontiguousarray(rgb[..., ::order]))[1].ravel()
    message = bags.serialize_message("humble", COMPRESSED_IMAGE, 1, format=format_name, data=data)
    assert np.array_equal(decode_compressed_image(message)[1].decode(), rgb)


@pytest.mark.parametrize("big_endian", [False, True])
def test_twelve_bit_image_round_trips(big_endian):
    samples = np.array([[0, 1600, 4095, 5000]], ">u2" if big_endian else "<u2")
    _, image = decode_image(bags.serialize_image(1, samples, "mono16", is_bigendian=big_endian), bit_depth=12)
    assert image.decode()[0, :, 0].tolist() == [0, 100, 255, 255]
    message = encode_image(1, "", replace(image, message=None))
    assert np.array_equal(decode_image(message, bit_depth=12)[1].decode(), image.decode())


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("bit_depth", [10, 12, 16])
def test_image_file_is_scaled_by_bit_depth(suffix, bit_depth):
    data = cv2.imencode(suffix, RGB[..., ::-1].astype(np.uint16) * 257 >> (16 - bit_depth))[1]
    message = bags.serialize_message("humble", COMPRESSED_IMAGE, 1, format="png", data=data)
    image = decode_compressed_image(message, bit_depth=bit_depth)[1]
    assert np.array_equal(image.decode(), RGB)
    assert np.array_equal(LazyImage.from_file_bytes(image.to_file_bytes()[1], "exported").decode(), RGB)


def test_bit_depth_leaves_eight_bit_file_unchanged():
    data = cv2.imencode(".png", RGB[..., ::-1])[1].tobytes()
    image = LazyImage.from_file_bytes(data, "a.png", bit_depth=12)
    assert np.array_equal(image.decode(), RGB)
    assert image.to_file_bytes() == ("png", data)
