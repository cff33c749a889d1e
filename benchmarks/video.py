"""Compare `evaluate` and `compare` on an MP4 file, as processes on all cores, with bare decoding and inference.

The reference is PyAV's decoding to RGB, as if it scaled perfectly to all cores, plus ONNX Runtime on ready tensors.

The video is a labelled sequence that is played forwards and backwards, for five minutes by default.
Usage: SYSUQ_DATA=... python -m benchmarks.video [FRAME_COUNT]
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
import onnx
import onnxruntime
from av.video.reformatter import VideoReformatter

from sysuq_ros import Detector, read
from sysuq_ros.inference.onnx_model import OnnxModel
from sysuq_ros.inference.parallel import CPU_COUNT

FRAME_RATE_HZ = 30


def write_video(sequence_path, frame_count, directory):
    """Write video.mp4 and gt.txt, and return the images of the source sequence."""
    source_frames = list(read(sequence_path))
    rows = []
    with av.open(directory / "video.mp4", "w") as video:
        stream = video.add_stream("libx264", FRAME_RATE_HZ, options={"preset": "veryfast"})
        stream.codec_context.height, stream.codec_context.width = source_frames[0].image.shape[:2]
        for frame_number, frame in enumerate(islice(cycle([*source_frames, *source_frames[::-1]]), frame_count), 1):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame.image, "rgb24")))
            for (left, top, right, bottom), object_id in zip(frame.truth.boxes, frame.truth.ids, strict=True):
                rows.append((frame_number, object_id, left, top, right - left, bottom - top, 1, 1, 1))
        video.mux(stream.encode())
    np.savetxt(directory / "gt.txt", rows, "%g", ",")
    return [frame.image for frame in source_frames]


def capture_model_inputs(model_path, images):
    """Return the input tensors that the detector passes to its network, for the first 50 of `images`."""
    session = OnnxModel(model_path, "cpu")
    detector = Detector(model_path, session=session)
    with patch.object(session, "run", wraps=session.run) as run:
        for image in images[:50]:
            detector(image)
    return [call.args[0] for call in run.call_args_list]


def time_onnx_runtime(model_path, model_inputs, inference_count):
    """Return the seconds for `inference_count` runs, extrapolated from a quarter of them.

    It takes the faster of one frame on all cores and one frame per core.
    """
    timed_count = inference_count // 4
    durations_s = []
    for thread_count, worker_count in ((CPU_COUNT, 1), (1, CPU_COUNT)):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        session = onnxruntime.InferenceSession(model_path, options, ["CPUExecutionProvider"])
        start = time.perf_counter()
        with ThreadPoolExecutor(worker_count) as pool:
            for _ in pool.map(partial(session.run, None), islice(cycle(model_inputs), timed_count)):
                pass
        durations_s.append((time.perf_counter() - start) * inference_count / timed_count)
    return min(durations_s)


def time_decoding(video_path):
    """Return the CPU seconds that decoding `video_path` to RGB takes on one thread, divided by the core count."""
    converter = VideoReformatter()
    start = time.process_time()
    with av.open(video_path) as video:
        video.streams.video[0].codec_context.thread_count = 1
        for frame in video.decode(video=0):
            converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
    return (time.process_time() - start) / CPU_COUNT


def time_command(directory, subcommand, *options):
    common_options = ("--labels", "gt.txt", "--class-map", "person=pedestrian", "-o", "out", "--overwrite")
    command = [sys.executable, "-m", "sysuq_ros", subcommand, "video.mp4", *map(str, options), *common_options]
    environment = os.environ | {"SYSUQ_CACHE": str(directory / subcommand)}
    start = time.perf_counter()
    subprocess.run(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main(directory, frame_count=9000):
    data_directory = Path(os.environ["SYSUQ_DATA"]).absolute()
    model_path = data_directory / "models/yolox_nano_416x256.onnx"
    images = write_video(data_directory / "footage/labelled/ETH-Sunnyday", frame_count, directory)
    model_inputs = capture_model_inputs(model_path, images)
    model_copy = onnx.load(model_path)
    model_copy.doc_string = "changes the digest, so that the copy has its own cache entries"
    onnx.save(model_copy, directory / "copy.onnx")
    time_command(directory, "evaluate", "--no-sweep", "--model", model_path, "--end", 2)  # compiles the kernels
    decoding_s = time_decoding(directory / "video.mp4")
    print("| Command | s | Bare decoding, s | Bare ONNX Runtime, s | Ratio | Cached, s |\n|---|--:|--:|--:|--:|--:|")
    for model_count, arguments in ((1, ("evaluate", "--no-sweep")), (2, ("compare", "--model", "copy.onnx"))):
        inference_s = time_onnx_runtime(model_path, model_inputs, model_count * frame_count)
        first_s, cached_s = (
            time_command(directory, *arguments, "--model", model_path, "--device", "cpu") for _ in range(2)
        )
        ratio = first_s / (decoding_s + inference_s)
        cells = f"{first_s:.1f} | {decoding_s:.1f} | {inference_s:.1f} | {ratio:.2f} | {cached_s:.1f}"
        print(f"| `{arguments[0]}` | {cells} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), *map(int, sys.argv[1:]))
