"""The environment and the fixtures of every test that needs ROS 2. A conftest.py imports them."""

import os
import re
from importlib.util import find_spec

import pytest

os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
os.environ["ROS_DOMAIN_ID"] = str(1 + os.getpid() % 100)
os.environ["ROS_PYTHON_CHECK_FIELDS"] = "1"
os.environ["SYSUQ_DIAGNOSTICS_PERIOD"] = "0.1"

SKIP_REASON = "this needs ROS 2: run `make test-ros`"
MISSING_ROS_MODULE = re.compile(r"No module named '(rclpy|rcl_interfaces|std_srvs|\w+_msgs)'")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Without ROS 2, skip the test modules that import it. The others still run."""
    report = yield
    if report.failed and not find_spec("rclpy") and MISSING_ROS_MODULE.search(report.longreprtext):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, SKIP_REASON)
    return report


@pytest.fixture(autouse=True)
def state_directory(tmp_path_factory):
    """A new directory for what nodes store between runs."""
    directory = tmp_path_factory.mktemp("state")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("ROS_HOME", str(directory))
        yield directory


@pytest.fixture
def graph(tmp_path):
    pytest.importorskip("rclpy", reason=SKIP_REASON)
    from support.graph import Graph

    graph = Graph(tmp_path)
    yield graph
    graph.close()


@pytest.fixture
def local_nodes():
    pytest.importorskip("rclpy", reason=SKIP_REASON)
    from support.local_nodes import LocalNodes

    with pytest.MonkeyPatch.context() as monkeypatch:
        local_nodes = LocalNodes(monkeypatch)
        yield local_nodes
        local_nodes.close()
