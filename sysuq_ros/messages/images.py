"""Conversion between RGB arrays and sensor_msgs/Image, sensor_msgs/CompressedImage or image files."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.errors import InputError
from sysuq_ros.messages.cdr import CdrReader, CdrWriter

MAX_PIXELS = 80_000_000
DEPTH_HEADER_BYTES = 12  # precede the PNG in a compressedDepth image
PNG_SIGNATURE = b"\x89PNG"
PNG_BIT_DEPTH_OFFSET = 24
JPEG_SIGNATURE = b"\xff\xd8"
FILE_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
EXIF_ORIENTATION_TAG = 0x0112
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)

# The channel count and OpenCV's conversion to RGB, by encoding without bit depth. OpenCV's Bayer names differ.
_PIXEL_FORMATS: dict[str, tuple[int, int | None]] = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, cv2.COLOR_GRAY2RGB),
    "bayer_rggb": (1, cv2.COLOR_BayerBG2RGB),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2RGB),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2RGB),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2RGB),
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUYV),
}
_PLANAR_CONVERSIONS = {"nv12": cv2.COLOR_YUV2RGB_NV12, "nv21": cv2.COLOR_YUV2RGB_NV21}
_OPENCV_FORMAT_NAMES = {"mono": "GRAY", "uyvy": "YUV_UYVY", "yuyv": "YUV_YUYV"}
_ALIASES = {"yuv422": "uyvy", "yuv422_yuy2": "yuyv"}
# cv_bridge's names for a plain array, whose channels are in OpenCV's order.
_ALIASES |= {f"{bits}uc{k}": f"{name}{bits}" for bits in (8, 16) for k, name in ((1, "mono"), (3, "bgr"), (4, "bgra"))}


@dataclass(frozen=True)
class LazyImage:
    """An image that is decoded on demand, at each call of `decode`."""

    decode: Callable[[], RgbImage]
    file_bytes: bytes | None = None  # a JPEG or PNG file with exactly these pixels, if there is one
    encoding: str = "rgb8"  # as received; `encode_image` uses it too
    message: bytes | None = None  # the serialized Image message that contains it
    bit_depth: int = 16  # the number of bits that the sensor uses in a 16-bit sample

    @classmethod
    def from_file_bytes(cls, data: bytes, source: object, bit_depth: int = 16) -> "LazyImage":
        """Wrap the contents of an image file. `source` names it in errors; `bit_depth` applies to 16-bit samples."""
        is_rescaled = bit_depth < 16 and data[PNG_BIT_DEPTH_OFFSET : PNG_BIT_DEPTH_OFFSET + 1] == bytes([16])
        is_reusable = data.startswith(JPEG_SIGNATURE) or (data.startswith(PNG_SIGNATURE) and not is_rescaled)
        return cls(partial(_decode_file, data, source, bit_depth), data if is_reusable else None)

    @classmethod
    def from_pixels(cls, pixels: RgbImage) -> "LazyImage":
        return cls(lambda: pixels)

    def to_file_bytes(self) -> tuple[str, bytes]:
        """Return the format, `jpeg` or `png`, and the file's bytes, without lossy recompression."""
        data = self.file_bytes or encode_image_file(self.decode(), ".png")
        return "png" if data.startswith(PNG_SIGNATURE) else "jpeg", data


def encode_image_file(pixels: RgbImage, suffix: str, quality: int = 90) -> bytes:
    options = [cv2.IMWRITE_JPEG_QUALITY, quality] if suffix == ".jpg" else []
    return cv2.imencode(suffix, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the width and height after EXIF orientation, reading only the file's header."""
    try:
        with PIL.Image.open(path, formats=FILE_FORMATS) as image:
            width, height = image.size
            is_transposed = (
                "exif" in image.info and image.getexif().get(EXIF_ORIENTATION_TAG) in TRANSPOSED_ORIENTATIONS
            )
    except (OSError, PIL.Image.DecompressionBombError):
        raise InputError(f"{path} is not a valid image of up to {MAX_PIXELS:,} pixels: replace it") from None
    return (height, width) if is_transposed else (width, height)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"an image of {width} x {height} is over the limit of {MAX_PIXELS:,} pixels: downscale it")


def _reduce_to_eight_bits(samples: NDArray[Any], bit_depth: int) -> NDArray[np.uint8]:
    return np.minimum(samples >> (bit_depth - 8), 255).astype(np.uint8)


def _decode_file(data: bytes, source: object, bit_depth: int) -> RgbImage:
    flags = cv2.IMREAD_COLOR | (cv2.IMREAD_ANYDEPTH if bit_depth < 16 else 0)
    try:
        _check_size(*PIL.Image.open(io.BytesIO(data), formats=FILE_FORMATS).size)  # reads only the header
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except PIL.Image.DecompressionBombError:
        raise InputError(f"{source} is over the limit of {MAX_PIXELS:,} pixels: downscale it") from None
    except (OSError, cv2.error):
        pixels = None
    if pixels is None:
        raise InputError(f"{source} is not a valid JPEG, PNG or TIFF image: replace it, or choose other images")
    if pixels.dtype == np.uint16:
        pixels = _reduce_to_eight_bits(pixels, bit_depth)
    elif pixels.dtype != np.uint8:
        raise InputError(f"{source} has {pixels.dtype} samples, and `bit_depth=` applies only to uint16: remove it")
    return cast(RgbImage, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))


@lru_cache(maxsize=32)
def _parse_encoding(encoding: str) -> tuple[str, int]:
    """Return the key of `encoding` in _PIXEL_FORMATS, and its bytes per sample."""
    canonical_name = _ALIASES.get(encoding.lower(), encoding.lower())
    pixel_format = re.sub(r"(8|16)$", "", canonical_name)
    if pixel_format not in _PIXEL_FORMATS:
        raise InputError(f"image encoding '{encoding}' is not supported: publish rgb8, bgr8, mono, Bayer or YUV")
    return pixel_format, 2 if canonical_name.endswith("16") else 1


def decode_raw_pixels(
    data: memoryview, height: int, width: int, encoding: str, is_big_endian: bool, step: int, bit_depth: int = 16
) -> RgbImage:
    """Convert `data`, which has rows of `step` bytes in a ROS `encoding`, to RGB."""
    _check_size(width, height)
    planar_conversion = _PLANAR_CONVERSIONS.get(encoding.lower())
    if planar_conversion and width % 2 == height % 2 == 0:  # a luma plane, then half as many rows of chroma
        planes = decode_raw_pixels(data, height * 3 // 2, width, "mono8", False, step)
        return cast(RgbImage, cv2.cvtColor(planes[..., 0], planar_conversion))
    pixel_format, sample_bytes = _parse_encoding(encoding)
    channel_count, conversion = _PIXEL_FORMATS[pixel_format]
    row_bytes = width * channel_count * sample_bytes
    step = step or row_bytes
    is_truncated = step < row_bytes or len(data) < (height - 1) * step + row_bytes
    if not (height and width) or is_truncated or (channel_count == 2 and width % 2):
        raise InputError(f"a {width} x {height} {encoding} image has {len(data)} bytes, step {step}: check the driver")
    shape = (height, width, channel_count)
    strides = (step, channel_count * sample_bytes, sample_bytes)
    if sample_bytes == 2 and bit_depth < 16:
        samples = np.ndarray(shape, ">u2" if is_big_endian else "<u2", data, 0, strides)
        pixels = _reduce_to_eight_bits(samples, bit_depth)
    else:  # only the high byte of a 16-bit sample is read
        pixels = np.ndarray(shape, np.uint8, data, int(sample_bytes == 2 and not is_big_endian), strides)
    contiguous_pixels = np.ascontiguousarray(pixels)
    return cast(RgbImage, contiguous_pixels if conversion is None else cv2.cvtColor(contiguous_pixels, conversion))


def decode_image(message: bytes, ros1: bool = False, bit_depth: int = 16) -> tuple[int, LazyImage]:
    """Return the stamp in nanoseconds and the image of a sensor_msgs/Image."""
    reader = CdrReader(message, ros1)
    stamp_ns, _ = reader.read_header()
    height = reader.read_number("I")
    width = reader.read_number("I")
    encoding = reader.read_string()
    is_big_endian = reader.read_number("B")
    step = reader.read_number("I")
    return stamp_ns, LazyImage(
        partial(decode_raw_pixels, reader.read_byte_array(), height, width, encoding, is_big_endian, step, bit_depth),
        encoding="rgb8" if encoding.lower() in _PLANAR_CONVERSIONS else encoding,
        message=None if ros1 else message,
        bit_depth=bit_depth,
    )


def decode_compressed_image(message: bytes, ros1: bool = False, bit_depth: int = 16) -> tuple[int, LazyImage]:
    """Return the stamp in nanoseconds and the image of a sensor_msgs/CompressedImage."""
    reader = CdrReader(message, ros1)
    stamp_ns, _ = reader.read_header()
    format_name = reader.read_string()
    data = bytes(reader.read_byte_array())
    data = data[DEPTH_HEADER_BYTES:] if "compressedDepth" in format_name else data
    image = LazyImage.from_file_bytes(data, f"a CompressedImage of format '{format_name}'", bit_depth)
    if bayer := re.match(r"bayer_[rgb]{4}", format_name):
        conversion = _PIXEL_FORMATS[_parse_encoding(bayer[0])[0]][1] or 0
        return stamp_ns, LazyImage(partial(_demosaic, image, data, conversion))
    # Only "compressed bgr" states that the channels were converted to OpenCV's order. For TIFF they never are.
    if re.search(r"compressed\s+rgb|^rgb.*(tiff|compressed)(?!.*(bgr|mono))", format_name):
        return stamp_ns, LazyImage(lambda: np.ascontiguousarray(image.decode()[..., ::-1]))
    return stamp_ns, image


def _demosaic(image: LazyImage, file_bytes: bytes, conversion: int) -> RgbImage:
    """Demosaic a single-channel file. A colour file has been demosaiced already."""
    pixels = image.decode()
    if len(PIL.Image.open(io.BytesIO(file_bytes), formats=FILE_FORMATS).getbands()) > 1:
        return pixels
    return cast(RgbImage, cv2.cvtColor(pixels[..., 0], conversion))


def encode_image(stamp_ns: int, frame_id: str, image: LazyImage) -> bytes:
    """Encode a sensor_msgs/Image in `image.encoding`. If `image.message` is set, return it with its original header."""
    if image.message:
        return image.message
    pixel_format, sample_bytes = _parse_encoding(image.encoding)
    rgb = image.decode()
    pixels: NDArray[Any] = rgb
    if pixel_format.startswith("bayer"):
        pixels = np.empty(rgb.shape[:2], np.uint8)
        for index, colour in enumerate(pixel_format[-4:]):
            row, column = divmod(index, 2)
            pixels[row::2, column::2] = rgb[row::2, column::2, "rgb".index(colour)]
    elif pixel_format != "rgb":
        opencv_name = _OPENCV_FORMAT_NAMES.get(pixel_format, pixel_format.upper())
        pixels = cv2.cvtColor(rgb, getattr(cv2, f"COLOR_RGB2{opencv_name}"))
    if sample_bytes == 2:
        pixels = (pixels.astype("<u2") * 257) >> (16 - image.bit_depth)  # 257 maps 255 to 65535
    pixels = np.ascontiguousarray(pixels)
    height, width = pixels.shape[:2]
    writer = CdrWriter().write_header(stamp_ns, frame_id)
    writer.write_numbers("I", (height, width)).write_string(image.encoding)
    writer.write_number("B", 0).write_number("I", pixels.nbytes // height)  # is_bigendian, step
    return writer.write_byte_array(pixels.data.cast("B")).to_bytes()


def encode_compressed_image(stamp_ns: int, frame_id: str, image: LazyImage) -> bytes:
    file_format, data = image.to_file_bytes()
    writer = CdrWriter().write_header(stamp_ns, frame_id).write_string(f"bgr8; {file_format} compressed bgr8")
    return writer.write_byte_array(data).to_bytes()
