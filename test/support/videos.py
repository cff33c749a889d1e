"""Write video files with FFmpeg, and corrupt them."""

from fractions import Fraction
from itertools import count

import av
import numpy as np

TICKS_PER_SECOND = 100


def write_video(path, images, times_s=None, codec="libx264", **options):
    """Write `images` at `times_s`, by default at 10 Hz. The codec ffv1 is lossless."""
    container_options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}  # the index precedes the data
    with av.open(str(path), "w", options=container_options) as container:
        stream = container.add_stream(codec, rate=10, options=options)
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.pix_fmt = "bgr0" if codec == "ffv1" else "yuv420p"
        for image, time_s in zip(images, count(0, 0.1) if times_s is None else times_s, strict=False):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            frame.pts, frame.time_base = round(time_s * TICKS_PER_SECOND), Fraction(1, TICKS_PER_SECOND)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def corrupt_frame(path, packet_index):
    """Overwrite the middle half of one packet with random bytes, and leave the container's index intact."""
    with av.open(str(path)) as container:
        packet = list(container.demux())[packet_index]
        offset, size = packet.pos + packet.size // 4, packet.size // 2
    data = bytearray(path.read_bytes())
    data[offset : offset + size] = np.random.default_rng(0).bytes(size)
    path.write_bytes(data)
