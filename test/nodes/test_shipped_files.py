"""The launch, parameter, aggregator and rviz files, checked against the real nodes."""

import re
from xml.etree import ElementTree

import pytest
import rclpy
import yaml
from rcl_interfaces.srv import DescribeParameters, ListParameters
from rclpy import qos
from support.launch_arguments import LAUNCH_DIRECTORY, create_arguments, parse_launch_file, read_argument_defaults
from support.manual import REPOSITORY_ROOT

from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.nodes.main import NODE_NAMES
from sysuq_ros.nodes.parameter_names import get_parameter_names_by_node
from sysuq_ros.ros.launch_parameters import add_settings, create_process_parameters
from sysuq_ros.ros.replay import format_qos_overrides
from sysuq_ros.ros.supervision import EXPECTED_FRAME_COUNT_VARIABLE

LAUNCH_FILE_NAMES = ("demo", "onboard", "monitor", "replay")
DEMO_NODE_NAMES = [name for name in NODE_NAMES if name != "classifier"]
ROS_PARAMETER_NAMES = {"use_sim_time", "start_type_description_service"}


def read_config(file_name):
    return yaml.safe_load((REPOSITORY_ROOT / "config" / file_name).read_text())


def get_include_arguments(launch):
    """Return the arguments that `launch` passes to each included file, by file name."""
    return {
        include.get("file").split("/")[-1]: {element.get("name"): element.get("value") for element in include}
        for include in launch.iter("include")
    }


def find_package_nodes(launch):
    return launch.findall(".//node[@pkg='sysuq_ros']")


def find_aggregator_groups(status_name):
    """Return the groups that match `status_name`. GenericAnalyzer uses std::regex_match."""
    parameters = read_config("diagnostic_aggregator.yaml")["/**"]["ros__parameters"]
    groups = [value for value in parameters.values() if isinstance(value, dict)]
    return [group["path"] for group in groups if any(re.fullmatch(regex, status_name) for regex in group["regex"])]


def test_shipped_files_match_running_nodes(graph, tmp_path):
    """One process serves all these checks, since starting it takes most of the time."""
    file_arguments = [
        argument
        for name in ("onboard", "demo")
        for argument in ("--params-file", REPOSITORY_ROOT / f"config/{name}.yaml")
    ]
    parameters = {"model": RUNWAY_MODEL, "calibration": RUNWAY_CALIBRATION, "folder": tmp_path}
    graph.start("pipeline", *file_arguments, stages=",".join(DEMO_NODE_NAMES), **parameters)
    graph.wait_until(lambda: "tracker: advisory" in graph.statuses, timeout_s=600)  # the first start compiles
    graph.wait_until_active(*DEMO_NODE_NAMES)

    reference_text = (REPOSITORY_ROOT / "docs/reference/nodes.md").read_text()
    listed_names = get_parameter_names_by_node() | {"pipeline": ["stages"]}
    for node_name in (*DEMO_NODE_NAMES, "pipeline"):
        all_names = graph.call_service(f"{node_name}/list_parameters", ListParameters).result.names
        names = sorted(set(all_names) - ROS_PARAMETER_NAMES)
        assert names == [name for name in listed_names[node_name] if not name.startswith("NAME.")]
        response = graph.call_service(f"{node_name}/describe_parameters", DescribeParameters, names=names)
        for descriptor in response.descriptors:
            assert descriptor.description
            assert f"`{descriptor.name}`" in reference_text
            if descriptor.name == "min_overlap":
                assert descriptor.floating_point_range[0].to_value == 0.35

    types_by_topic = {
        name.removeprefix(f"/{graph.namespace}/"): types for name, types in graph.node.get_topic_names_and_types()
    }
    for name in LAUNCH_FILE_NAMES:
        remapped_topics = {remap.get("from") for remap in parse_launch_file(name).iter("remap")}
        assert remapped_topics <= {*types_by_topic, "classification", "camera_info", "$(var sysuq_input)"}
    for display in read_config("dashboard.rviz")["Visualization Manager"]["Displays"]:
        assert types_by_topic[display["Topic"]["Value"]][0].endswith(display["Class"].split("/")[1])

    group_by_node = {"detector": "Model", "monitor": "Monitor", "tracker": "Tracker"}
    for relative_name, status in graph.statuses.items():
        expected_groups = [group_by_node.get(relative_name.partition(":")[0], "Tools")]
        assert find_aggregator_groups(status.name) == find_aggregator_groups(relative_name) == expected_groups


def test_aggregator_matches_each_node_of_package_only():
    assert all(find_aggregator_groups(f"robot/front/{name}: lifecycle") for name in NODE_NAMES)
    assert not find_aggregator_groups("battery_monitor: voltage")


@pytest.mark.parametrize("file_name", ["onboard.yaml", "demo.yaml"])
def test_parameter_file_sets_only_declared_parameters(file_name):
    names_by_node = get_parameter_names_by_node()
    for node_pattern, section in read_config(file_name).items():
        assert section["ros__parameters"].keys() <= set(names_by_node[node_pattern.removeprefix("/**/")])


@pytest.mark.parametrize(("name", "executable"), [("onboard", "pipeline"), ("monitor", "monitor_node")])
def test_launch_arguments_set_only_declared_parameters(name, executable):
    launch = parse_launch_file(name)
    assert get_include_arguments(launch)["supervise.launch.py"]["sysuq_executable"] == executable
    processes = create_process_parameters(executable, create_arguments(name, recorder="true", advisory="false"))
    assert list(processes) == [node.get("exec") for node in find_package_nodes(launch)]
    names_by_node = get_parameter_names_by_node()
    for process in processes.values():
        declared_names = {name for node_name in process.node_names for name in names_by_node[node_name]}
        assert process.shared_values.keys() <= {*declared_names, "use_sim_time", "stages"}


def test_launch_arguments_override_every_section_of_parameter_file(tmp_path):
    user_path, launch_path = tmp_path / "user.yaml", tmp_path / "launch.yaml"
    user_path.write_text(
        "/**: {ros__parameters: {timeout: 1}}\n"
        "/**/tracker: {ros__parameters: {advisory: true, timeout: 1}}\n"
        "/robot/tracker: {ros__parameters: {use_sim_time: false}}\n"
    )
    arguments = create_arguments("onboard", advisory="false", use_sim_time="true", model="n")
    pipeline = create_process_parameters("pipeline", arguments)["pipeline"]
    add_settings([pipeline], {"tracker.timeout": "3", "timeout": "2"}, get_parameter_names_by_node())
    launch_path.write_text(pipeline.format_yaml())
    rclpy.init(args=["--ros-args", "--params-file", str(user_path), "--params-file", str(launch_path)])
    try:
        node = rclpy.create_node("tracker", namespace="robot", automatically_declare_parameters_from_overrides=True)
        values = [node.get_parameter(name).value for name in ("advisory", "use_sim_time", "timeout", "model")]
        node.destroy_node()
    finally:
        rclpy.shutdown()
    assert values == [False, True, 3, "n"]


@pytest.mark.parametrize("name", LAUNCH_FILE_NAMES)
def test_launch_file_uses_existing_variables_files_and_arguments(name):
    text, launch = (LAUNCH_DIRECTORY / f"{name}.launch.xml").read_text(), parse_launch_file(name)
    variables = {element.get("name") for tag in ("arg", "let") for element in launch.iter(tag)}
    assert set(re.findall(r"\$\(var (\w+)\)", text)) <= {*variables, "sysuq_parameters", "sysuq_camera_info"}
    for path in re.findall(r'\$\(find-pkg-share sysuq_ros\)/([^"]+)', text):
        assert (REPOSITORY_ROOT / path).exists() or (REPOSITORY_ROOT / "sysuq_ros" / path).exists()
    for file_name, arguments in get_include_arguments(launch).items():
        defaults = read_argument_defaults(LAUNCH_DIRECTORY / file_name)
        required_names = {argument for argument, default in defaults.items() if default is None}
        assert required_names <= arguments.keys() <= defaults.keys()


@pytest.mark.parametrize("name", LAUNCH_FILE_NAMES)
def test_launch_file_is_supervised_and_forwards_common_arguments(name):
    launch = parse_launch_file(name)
    common_defaults = {"check_age": "true", "recorder": "false", "recordings": "~/sysuq-recordings"}
    assert common_defaults.items() <= read_argument_defaults(LAUNCH_DIRECTORY / f"{name}.launch.xml").items()
    arguments_by_file = get_include_arguments(launch)
    if "supervise.launch.py" not in arguments_by_file:
        assert all(arguments_by_file["onboard.launch.xml"][key] == f"$(var {key})" for key in common_defaults)
    for node in find_package_nodes(launch):
        assert node.get("respawn") == "true"
        assert float(node.get("respawn_delay")) > 0  # or a node with invalid settings restarts before the launch ends
        assert node.findall("param")[-1].get("from") == f"$(var sysuq_parameters)/{node.get('exec')}.yaml"


@pytest.mark.parametrize("name", LAUNCH_FILE_NAMES)
def test_launch_file_keeps_namespace_relative(name):
    assert all(node.get("namespace") == "$(var namespace)" for node in parse_launch_file(name).iter("node"))


def test_onboard_launch_remaps_topics_of_observers():
    nodes = find_package_nodes(parse_launch_file("onboard"))
    (camera, runway, camera_info), dashboard_remaps, recorder_remaps = (
        [remap.attrib for remap in node.iter("remap")] for node in nodes
    )
    assert (dashboard_remaps, recorder_remaps) == ([camera], [camera, runway, camera_info])
    assert nodes[-1].get("if") == "$(var recorder)"
    assert nodes[0].find("env").get("name") == EXPECTED_FRAME_COUNT_VARIABLE


@pytest.mark.parametrize("node_name", ["dashboard", "recorder"])
def test_launched_observer_subscribes_with_bounded_queues(local_nodes, node_name, tmp_path):
    """A subscription that keeps all messages would apply back pressure to a lossless pipeline."""
    arguments = create_arguments("onboard", lossless="true", recorder="true", recordings=str(tmp_path))
    parameters = create_process_parameters("pipeline", arguments)[f"{node_name}_node"].shared_values
    local_nodes.start(node_name, **parameters)
    local_nodes.process.bus.refresh()
    subscriptions = [subscription for node in local_nodes.process.nodes for subscription in node.subscriptions]
    assert {subscription.qos_profile.history for subscription in subscriptions} == {qos.HistoryPolicy.KEEP_LAST}


def test_replay_launch_uses_bag_clock():
    """With use_sim_time, the monitor neither reads nor writes its stored alarm."""
    arguments = get_include_arguments(parse_launch_file("replay"))["onboard.launch.xml"]
    assert {"use_sim_time": "true", "watchers_check_age": "false"}.items() <= arguments.items()


def test_player_qos_overrides_are_reliable_and_keep_all():
    overrides = yaml.safe_load(format_qos_overrides(["/camera", "/runway"]))
    assert list(overrides) == ["/camera", "/runway"]
    for policies in overrides.values():  # parsed as ros2bag does
        profile = qos.QoSProfile(
            **{
                name: getattr(qos, f"QoS{name.capitalize()}Policy").get_from_short_key(value)
                for name, value in policies.items()
            }
        )
        assert (profile.reliability, profile.history) == (qos.ReliabilityPolicy.RELIABLE, qos.HistoryPolicy.KEEP_ALL)


def test_package_depends_on_bag_storage_plugins_and_lifecycle_messages():
    dependencies = {element.text for element in ElementTree.parse(REPOSITORY_ROOT / "package.xml").iter("exec_depend")}
    assert {"rosbag2", "rosbag2_storage_mcap", "lifecycle_msgs"} <= dependencies


def test_install_steps_upgrade_pip_first():
    text = (REPOSITORY_ROOT / "docs/reference/install.md").read_text()
    assert re.findall(r"^pip install .*", text, re.MULTILINE)[0].startswith("pip install --upgrade pip")
