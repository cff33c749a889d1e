"""Image inputs and outputs. In one process, each received image is decoded at most once."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from sensor_msgs.msg import CompressedImage, Image

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.messages.images import LazyImage, decode_compressed_image, decode_image, encode_image
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.ports import Decoder, InputPort, OutputPort, StampedMessage

IMAGE_QUEUE_DEPTH = 2


def subscribe_image(
    node: BaseNode, topic: str, handler: Callable[[StampedMessage], None], **options: bool
) -> InputPort:
    """Subscribe to an Image or CompressedImage topic. Each value is a LazyImage, and `options` go to `subscribe`."""
    return node.subscribe(topic, _get_decoders(node.common_settings.bit_depth), handler, **options)


def create_image_output(node: BaseNode, topic: str) -> OutputPort:
    """Return a port that publishes a StampedMessage of a LazyImage as an Image."""
    return OutputPort(node, topic, Image, lambda message: encode_image(*message), depth=IMAGE_QUEUE_DEPTH)


def cache_pixels(image: LazyImage) -> LazyImage:
    """Return `image` with a `decode` that runs once, even if two threads call it together."""
    lock = threading.Lock()
    pixels: RgbImage | None = None

    def decode_once() -> RgbImage:
        nonlocal pixels
        with lock:
            if pixels is None:
                pixels = image.decode()
            return pixels

    return replace(image, decode=decode_once)


@cache
def _get_decoders(bit_depth: int) -> dict[type, Decoder]:
    """Return the same functions to every node, since a received message caches its value by decoder."""
    return {
        Image: lambda data: cache_pixels(decode_image(data, bit_depth=bit_depth)[1]),
        CompressedImage: lambda data: cache_pixels(decode_compressed_image(data, bit_depth=bit_depth)[1]),
    }
