import csv
import shlex
import subprocess
import sys
import time
from itertools import groupby
from pathlib import Path

import yaml
from diagnostic_msgs.msg import DiagnosticArray
from sensor_msgs.msg import CameraInfo
from std_msgs.msg import Bool
from support.manual import REPOSITORY_ROOT, read_example_blocks, split_commands
from vision_msgs.msg import Detection2DArray, Detection3DArray

from sysuq_ros.messages.cdr import CdrReader
from sysuq_ros.recordings.bag_storage import Bag
from sysuq_ros.ros.conversions import decode_advisory
from sysuq_ros.ros.diagnostics import OK


class TwistMuxListener:
    """The locks of a twist_mux parameter file: each holds while its topic is true, or silent for its timeout."""

    def __init__(self, graph, path):
        parameters = yaml.safe_load(Path(path).read_text())["/**/twist_mux"]["ros__parameters"]
        self._locks, self._topics = parameters["locks"], parameters["topics"]
        self._released_at = dict.fromkeys(self._locks)  # None while the last value is true
        self.history = [self.list_passed_commands()]
        for name, lock in self._locks.items():
            graph.node.create_subscription(
                Bool, lock["topic"], lambda flag, name=name: self._handle_flag(name, flag), 100
            )

    def list_passed_commands(self):
        priorities = [
            lock["priority"]
            for name, lock in self._locks.items()
            if self._released_at[name] is None or time.monotonic() - self._released_at[name] > lock["timeout"]
        ]
        return [name for name, topic in self._topics.items() if topic["priority"] >= max(priorities, default=0)]

    def _handle_flag(self, name, flag):
        self._released_at[name] = None if flag.data else time.monotonic()
        self.history.append(self.list_passed_commands())


def test_example_listener_lands_only_while_chain_runs_and_reads_clear(graph, tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    chain_block, listener_block, *_ = read_example_blocks("docs/deploy.md")
    (command,) = split_commands(chain_block)
    executable, _, *arguments = shlex.split(command)
    log_path = tmp_path / "decisions"
    listener_command = [sys.executable, "-c", listener_block.text, "--ros-args", "-r", f"__ns:=/{graph.namespace}"]
    with log_path.open("w") as log_file, subprocess.Popen(listener_command, stdout=log_file) as listener:
        try:
            graph.wait_until(lambda: log_path.read_text().startswith("go around\n"))
            pipeline = graph.start(executable, *arguments)
            graph.wait_until(lambda: log_path.read_text().endswith("land\n"))
            pipeline.kill()
            graph.wait_until(lambda: log_path.read_text().endswith("go around\n" * 10))
        finally:
            listener.kill()


def test_ground_robot_example_locks_twist_mux_as_evaluator_predicts(graph, sysuq):
    Path("config").symlink_to(REPOSITORY_ROOT / "config")
    simulate_block, study_block, evaluate_block, nodes_block = read_example_blocks("docs/deploy.md")[2:]
    Path("robot.yaml").write_text(study_block.text)
    tracker_words, twist_mux_words, player_words = map(shlex.split, split_commands(nodes_block))
    tracker = graph.start(tracker_words[0], *tracker_words[2:])
    for block in (simulate_block, evaluate_block):
        sysuq(*shlex.split(block.text)[1:])
    with Path("robot-results/zones.csv").open() as file:
        rows = list(csv.DictReader(file))
    expected_states = [
        [row["state"] for row in rows if row["zone"] == name for _ in range(int(row["frames"]))]
        for name in ("caution", "stop")
    ]

    listener = TwistMuxListener(graph, twist_mux_words[-1])
    advisories, tracks = (
        graph.collect("advisory", DiagnosticArray, raw=True),
        graph.collect("tracks_3d", Detection3DArray),
    )
    publishers = {
        "/camera_info": graph.create_publisher("camera_info", CameraInfo),
        "/detections": graph.create_publisher("detections", Detection2DArray),
    }
    graph.wait_for_discovery(["tracker"], publishers.values())
    graph.wait_until(lambda: advisories and len(listener.history) > 10)
    assert not any(listener.history)
    messages = [(topic, bytes(data)) for topic, data in Bag(Path(player_words[-1]), False).read_messages(publishers)]
    camera_data = next(data for topic, data in messages if topic == "/camera_info")
    graph.wait_for_status("tracker: ground", OK, action=lambda: publishers["/camera_info"].publish(camera_data))
    for topic, data in messages:
        publishers[topic].publish(data)
    headers = [CdrReader(data).read_header() for topic, data in messages if topic == "/detections"]
    graph.wait_until(lambda: any(CdrReader(data).read_header() == headers[-1] for data in advisories[-5:]))
    advisory_by_header = {CdrReader(data).read_header(): data for data in advisories}
    live_states = [
        tuple(zone.advisory.state.value for zone in decode_advisory(advisory_by_header[header]).zones)
        for header in headers
    ]
    assert live_states == list(zip(*expected_states, strict=True))
    assert any(message.detections for message in tracks)

    expected_commands = [
        [] if stop_state != "clear" else ["operator"] if caution_state != "clear" else ["autonomy", "operator"]
        for caution_state, stop_state in live_states
    ]
    phases = [commands for commands, _ in groupby(expected_commands)]
    assert list(map(len, phases)) == [0, 2, 1, 2, 1, 0, 1, 2]

    def has_seen_phases():
        history = iter(listener.history)  # on a slow machine, timeouts add locks in between
        return all(commands in history for commands in phases)

    graph.wait_until(has_seen_phases)
    tracker.kill()
    tracker.wait()
    graph.wait_until(lambda: not listener.list_passed_commands())
