import os
from importlib.util import find_spec

import pytest

os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
os.environ["ROS_DOMAIN_ID"] = str(1 + os.getpid() % 100)
os.environ["ROS_PYTHON_CHECK_FIELDS"] = "1"
os.environ["SYSUQ_DIAGNOSTICS_PERIOD"] = "0.1"

if not find_spec("rclpy"):
    pytest.skip("these need ROS 2: run `make test-ros`", allow_module_level=True)


@pytest.fixture
def graph(tmp_path):
    from support.graph import Graph

    graph = Graph(tmp_path)
    yield graph
    graph.close()
