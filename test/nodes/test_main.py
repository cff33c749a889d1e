import os
import signal
import time

import pytest
from sensor_msgs.msg import Image
from support.cameras import create_sender

from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.ros.diagnostics import OK

# Stands in for ONNX Runtime after a GPU fault.
FAULTY_RUNTIME = """
import os, time, onnxruntime
original_run = onnxruntime.InferenceSession.run
def run(*arguments, **options):
    if not os.path.exists({trigger!r}):
        return original_run(*arguments, **options)
    os.write(2, b"fault injected\\n")
    time.sleep({hang_duration_s})
    raise RuntimeError("CUDA failure 700")
onnxruntime.InferenceSession.run = run
"""


@pytest.fixture
def start_faulty_detector(graph, tmp_path, monkeypatch):
    """A function that starts a detector, breaks its model once it works, and returns the process and the camera."""

    def start(hang_duration_s, **parameters):
        trigger = tmp_path / "trigger"
        source = FAULTY_RUNTIME.format(trigger=str(trigger), hang_duration_s=hang_duration_s)
        (tmp_path / "sitecustomize.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        process = graph.start("detector_node", model=RUNWAY_MODEL, threads=1, **parameters)
        process.may_fail = True
        send_frame = create_sender(graph.create_publisher("image", Image))
        graph.wait_for_status("detector: image", OK, action=send_frame)
        trigger.touch()
        return process, send_frame

    return start


@pytest.mark.parametrize(
    ("hang_duration_s", "hang_timeout_s", "reason"), [(0, 3600, "CUDA failure 700"), (3600, 4, "hang_timeout=4 s")]
)
def test_broken_model_ends_process_for_respawn(graph, start_faulty_detector, hang_duration_s, hang_timeout_s, reason):
    process, send_frame = start_faulty_detector(hang_duration_s, hang_timeout=hang_timeout_s)
    graph.wait_until(lambda: process.poll() is not None, send_frame)
    assert process.returncode == 1
    assert reason in process.read_output().splitlines()[-1]


def test_sigterm_ends_process_with_hung_model(graph, start_faulty_detector):
    process, send_frame = start_faulty_detector(3600, hang_timeout=3600)
    graph.wait_until(lambda: "fault injected" in process.read_output(), send_frame)
    process.terminate()
    assert process.wait(30) == 0


@pytest.mark.parametrize("signal_numbers", [[signal.SIGINT] * 2, [signal.SIGTERM]])
def test_signals_end_busy_pipeline_cleanly(graph, signal_numbers):
    stages = "simulator,injector,detector,tracker,monitor"
    process = graph.start("pipeline", stages=stages, model=RUNWAY_MODEL, calibration=RUNWAY_CALIBRATION, threads=1)
    graph.wait_for_status("monitor: alarm", OK)
    for signal_number in signal_numbers:
        process.send_signal(signal_number)
        time.sleep(0.02)
    assert process.wait(30) == 0


def test_sigint_ends_loading_pipeline_cleanly(graph):
    process = graph.start("pipeline", model=RUNWAY_MODEL, calibration=RUNWAY_CALIBRATION, threads=1)
    graph.wait_until(lambda: "tracker: lifecycle" in graph.statuses)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0


@pytest.mark.parametrize(
    ("executable", "parameters", "reason"),
    [
        ("detector_node", {}, "no model was given: name an ONNX file with the parameter model"),
        ("tracker_node", {"min_overlap": 7}, "min_overlap"),
        ("pipeline", {"stages": "traker"}, "did you mean 'tracker'"),
        ("monitor_node", {"monitor:latched": True}, "'latched': did you mean 'latch'"),
    ],
)
def test_invalid_parameter_exits_with_one_line(graph, executable, parameters, reason):
    process = graph.start(executable, **parameters)
    assert process.wait(90) == 2
    (line,) = process.read_output().splitlines()
    assert reason in line


@pytest.mark.parametrize(
    ("text", "reason"),
    [("a: [1\n", "params.yaml"), ("/**: {ros__parameters: {use_sim_time: maybe}}\n", "use_sim_time")],
)
def test_invalid_parameter_file_exits_with_one_line(graph, tmp_path, text, reason):
    (tmp_path / "params.yaml").write_text(text)
    process = graph.start("injector_node", "--params-file", tmp_path / "params.yaml")
    assert process.wait(90) == 2
    (line,) = process.read_output().splitlines()
    assert reason in line


def test_node_accepts_parameter_file_shared_with_other_nodes(graph, tmp_path):
    (tmp_path / "params.yaml").write_text(
        "/**: {ros__parameters: {min_score: 0.3, stages: detector, qos_overrides./other.publisher.depth: 1}}\n"
        "/**/monitor: {ros__parameters: {latch: true}}\n"
        "/**/injector: {ros__parameters: {seed: 1}}\n"
    )
    graph.start("injector_node", "--params-file", tmp_path / "params.yaml")
    graph.wait_until_active("injector")
