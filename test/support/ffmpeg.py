"""FFmpeg's command line, which writes the test videos and is the reference for their frames."""

import shlex
import shutil
import subprocess

import numpy as np
import pytest

FRAME_RATE_HZ = 10
FRAME_COUNT = 60
PATTERN = f"-f lavfi -i testsrc2=size=96x64:rate={FRAME_RATE_HZ}:duration={FRAME_COUNT / FRAME_RATE_HZ}"

requires_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="install ffmpeg")


def run_ffmpeg(arguments):
    """Run `ffmpeg` with the space-separated `arguments`, and return its standard output."""
    command = ["ffmpeg", "-nostdin", "-v", "error", "-y", *shlex.split(arguments)]
    result = subprocess.run(command, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def decode_with_ffmpeg(path):
    """Return every frame that `ffmpeg` shows for `path`, as one RGB array."""
    data = run_ffmpeg(f"-threads 1 -i {path} -fps_mode passthrough -pix_fmt rgb24 -c:v ppm -f rawvideo -")
    _, width, height, _ = data.split(maxsplit=3)
    frame_bytes = 3 * int(width) * int(height)
    header_bytes = len(b"P6\n%b %b\n255\n" % (width, height))
    rows = np.frombuffer(data, np.uint8).reshape(-1, header_bytes + frame_bytes)
    return rows[:, header_bytes:].reshape(-1, int(height), int(width), 3)
