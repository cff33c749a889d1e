"""Time one ONNX model on a GPU: the bare session in each mode, and `sysuq evaluate` from an MP4 to the report.

    python -m benchmarks.gpu MODEL VIDEO...

The model needs a fixed image size. A row that the model or the install cannot run says why.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import sysuq_ros
from sysuq_ros.core.errors import summarize_error
from sysuq_ros.inference.onnx_model import CUDA_OPTIONS, PROVIDERS

WARM_UP_RUN_COUNT = 20
TIMED_RUN_COUNT = 300
BATCH_SIZES = (8, 32)
CUDA = (PROVIDERS["cuda"], CUDA_OPTIONS)
CUDA_GRAPH = (PROVIDERS["cuda"], {**CUDA_OPTIONS, "enable_cuda_graph": "1"})
TENSORRT_FP16 = (PROVIDERS["tensorrt"], {"trt_fp16_enable": True})


def prepare_run(session, name, tensor):
    return partial(session.run, None, {name: tensor})


def prepare_bound_run(session, name, tensor):
    """Return a function that runs `session` on preallocated device buffers, with the copies to and from the host."""
    to_device = partial(onnxruntime.OrtValue.ortvalue_from_numpy, device_type="cuda")
    uncaptured_run = onnxruntime.RunOptions()
    uncaptured_run.add_run_config_entry("gpu_graph_id", "-1")
    input_buffer = to_device(tensor)
    output_buffers = [to_device(output) for output in session.run(None, {name: tensor}, uncaptured_run)]
    binding = session.io_binding()
    binding.bind_ortvalue_input(name, input_buffer)
    for spec, output_buffer in zip(session.get_outputs(), output_buffers, strict=True):
        binding.bind_ortvalue_output(spec.name, output_buffer)

    def run():
        input_buffer.update_inplace(tensor)
        session.run_with_iobinding(binding)
        return [output_buffer.numpy() for output_buffer in output_buffers]

    return run


def time_session(model_path, provider, prepare, batch_size=1):
    """Return the median milliseconds for each image."""
    session = onnxruntime.InferenceSession(model_path, providers=[provider])
    if session.get_providers()[0] != provider[0]:
        raise RuntimeError(f"{provider[0]} did not load")
    (spec,) = session.get_inputs()
    run = prepare(session, spec.name, np.random.default_rng(0).random((batch_size, *spec.shape[1:]), np.float32))
    times_s = []
    for _ in range(WARM_UP_RUN_COUNT + TIMED_RUN_COUNT):
        run()
        times_s.append(time.perf_counter())
    return 1000 * np.median(np.diff(times_s[WARM_UP_RUN_COUNT:])) / batch_size


def time_evaluate(model_path, video_paths):
    """Return the seconds of one whole process, with no cached model output."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "sysuq_ros", "evaluate", *video_paths, "--model", model_path, "--no-sweep"]
        command += ["--device", "cuda", "-o", str(Path(directory) / "results")]
        start_s = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"SYSUQ_CACHE": directory})
        return time.perf_counter() - start_s


def main(model_path, *video_paths):
    onnxruntime.preload_dlls()
    onnxruntime.set_default_logger_severity(4)
    modes = {
        "CUDA": (CUDA, prepare_run),
        "CUDA, bound buffers": (CUDA, prepare_bound_run),
        "CUDA graph, bound buffers": (CUDA_GRAPH, prepare_bound_run),
        **{f"CUDA, batches of {size}": (CUDA, prepare_run, size) for size in BATCH_SIZES},
        "TensorRT, fp16": (TENSORRT_FP16, prepare_run),
    }
    for name, arguments in modes.items():
        try:
            print(f"{name}: {time_session(model_path, *arguments):.3f} ms for each image")
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            print(f"{name}: not run ({summarize_error(error)})")
    if video_paths:
        frame_count = sum(1 for path in video_paths for _ in sysuq_ros.read(path))
        duration_s = min(time_evaluate(model_path, video_paths) for _ in range(2))  # the first run may compile
        print(f"evaluate: {frame_count} frames in {duration_s:.1f} s, {frame_count / duration_s:.0f} a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
