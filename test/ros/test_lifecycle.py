import os
import subprocess
import sys
import threading

import pytest
from rclpy.parameter import Parameter
from sensor_msgs.msg import Image
from std_msgs.msg import Bool, Float32
from support.cameras import create_sender

from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.ros.diagnostics import ERROR, OK, WARN

PARAMETERS_BY_NODE = {
    "simulator": {"landings": "noon_clear"},
    "injector": {},
    "detector": {"model": RUNWAY_MODEL, "threads": 1},
    "monitor": {"calibration": RUNWAY_CALIBRATION},
    "tracker": {},
    "dashboard": {},
    "recorder": {},
}
# Blocks the import of a node's module, and so its configuration, until a file exists.
BLOCKING_IMPORT = """
import os, sys, time
class Finder:
    def find_spec(self, name, *_):
        while name == "sysuq_ros.nodes.monitor_node" and not os.path.exists({trigger!r}):
            time.sleep(0.05)
sys.meta_path.insert(0, Finder())
"""


def count_entities(host):
    return [len(list(entities)) for entities in (host.publishers, host.subscriptions, host.timers, host.services)]


def set_parameter(host, name, value):
    return host.set_parameters([Parameter(name, value=value)])[0]


@pytest.mark.parametrize("name", PARAMETERS_BY_NODE)
def test_transitions_repeat_without_leaks(local_nodes, tmp_path, name):
    parameters = PARAMETERS_BY_NODE[name] | ({"folder": tmp_path} if name == "recorder" else {})
    host = local_nodes.create(name, **parameters)
    initial_counts = count_entities(host)
    threads_before = set(threading.enumerate())
    for _ in range(2):
        for transition, state in [
            ("configure", "inactive"),
            *[("activate", "active"), ("deactivate", "inactive")] * 2,
            ("cleanup", "unconfigured"),
        ]:
            getattr(host, f"trigger_{transition}")()
            assert host.state == state, host.configure_error
        assert count_entities(host) == initial_counts
    for thread in set(threading.enumerate()) - threads_before:
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.parametrize(("name", "topic"), [("monitor", "out_of_calibration"), ("tracker", "incursion")])
def test_flag_is_true_in_every_state_but_active(local_nodes, name, topic):
    flags = local_nodes.collect(topic)
    host = local_nodes.create(name, **PARAMETERS_BY_NODE[name])
    for transitions in ([], ["configure"], ["activate", "deactivate"], ["cleanup"], ["shutdown"]):
        for transition in transitions:
            getattr(host, f"trigger_{transition}")()
        flags.clear()
        for _ in range(5):
            local_nodes.advance(0.1)
        assert flags == [True] * 5


def test_tracker_without_advisory_publishes_no_incursion(local_nodes):
    flags = local_nodes.collect("incursion")
    local_nodes.create("tracker", advisory=False)
    local_nodes.advance(1)
    assert flags == []


def test_failed_configure_can_be_corrected(local_nodes):
    host = local_nodes.create("monitor", calibration="absent.json")
    initial_counts = count_entities(host)
    host.trigger_configure()
    assert (host.state, count_entities(host)) == ("unconfigured", initial_counts)
    assert set_parameter(host, "calibration", str(RUNWAY_CALIBRATION)).successful
    host.trigger_configure()
    assert host.state == "inactive"


def test_configured_node_accepts_only_live_parameters(local_nodes):
    host = local_nodes.start("injector").host
    assert set_parameter(host, "amount", 0.1).successful
    assert "seed cannot be set while the node is active" in set_parameter(host, "seed", 1).reason


def test_live_parameter_survives_cleanup(local_nodes):
    host = local_nodes.start("injector").host
    set_parameter(host, "amount", 0.1)
    for transition in (host.trigger_deactivate, host.trigger_cleanup, host.trigger_configure):
        transition()
    assert local_nodes.get_status(host.component, "perturbation").values["amount"] == 0.1


def test_nothing_heavy_is_imported_before_flags():
    code = "import sys, sysuq_ros.nodes.main, sysuq_ros.ros.lifecycle; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numba", "pydantic", "cv2", "onnxruntime", "scipy"}.intersection(modules)


def test_flag_is_published_while_node_loads(graph, tmp_path, monkeypatch):
    trigger = tmp_path / "trigger"
    (tmp_path / "sitecustomize.py").write_text(BLOCKING_IMPORT.format(trigger=str(trigger)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    flags = graph.collect("out_of_calibration", Bool)
    process = graph.start("monitor_node", calibration=RUNWAY_CALIBRATION)
    graph.wait_until(lambda: len(flags) >= 10)
    assert graph.get_state("monitor") == "unconfigured"
    assert "ready:" not in process.read_output()
    trigger.touch()
    graph.wait_until_active("monitor")
    assert all(flag.data for flag in flags)
    assert "ready: monitor" in process.read_output()


def test_pipeline_follows_lifecycle_services(graph):
    graph.start("pipeline", stages="detector,monitor", model=RUNWAY_MODEL, threads=1, autostart=False)
    flags, health = graph.collect("out_of_calibration", Bool), graph.collect("health", Float32)
    send_frame = create_sender(graph.create_publisher("image", Image))
    graph.wait_for_status("monitor: lifecycle", WARN, "unconfigured")
    assert not graph.change_state("monitor", "activate")
    assert not graph.change_state("monitor", "configure")
    graph.wait_for_status("monitor: lifecycle", ERROR, "calibration")
    assert graph.set_parameter("monitor", "calibration", str(RUNWAY_CALIBRATION)).successful
    for _ in range(2):
        for node_name in ("monitor", "detector"):  # against the data flow
            assert graph.change_state(node_name, "configure")
            assert graph.change_state(node_name, "activate")
        graph.wait_for_status("monitor: alarm", OK, action=send_frame)
        assert graph.change_state("monitor", "deactivate")
        graph.wait_for_status("monitor: lifecycle", WARN, "inactive")
        flags.clear()
        graph.wait_until(lambda: [flag.data for flag in flags[-10:]] == [True] * 10, send_frame)
        graph.wait_until(lambda: health[-1].data == 0, send_frame)
        assert graph.change_state("detector", "deactivate")
        for node_name in ("monitor", "detector"):
            assert graph.change_state(node_name, "cleanup")
    assert graph.change_state("monitor", "shutdown")
    assert graph.get_state("monitor") == "finalized"
