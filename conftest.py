"""Selects the tests for `colcon test`, which passes no paths. The whole suite needs data and reference libraries."""

from importlib.util import find_spec

import pytest

COLCON_TESTS = (
    "test/ros/test_launch_parameters.py",
    "test/ros/test_replay.py",
    "test/ros/test_drain.py",
    "test/nodes/test_shipped_files.py",
)
LAUNCH_TESTS = "test/nodes/test_launch.py"  # these need `ros2 launch`, which has no wheel, and the built package


def pytest_configure(config):
    is_colcon_test = getattr(config.option, "junitprefix", None) == "sysuq_ros"
    if is_colcon_test and config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        config.args = [*COLCON_TESTS, LAUNCH_TESTS] if find_spec("ros2launch") else list(COLCON_TESTS)


def pytest_ignore_collect(collection_path, config):
    """Leave LAUNCH_TESTS out of a directory's tests. pytest does not call this for a file that is given by name."""
    return collection_path == config.rootpath / LAUNCH_TESTS or None
