from support.ros_fixtures import graph, local_nodes, pytest_make_collect_report, state_directory  # noqa: F401
