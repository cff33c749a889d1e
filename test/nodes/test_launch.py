"""The launch files under the real `ros2 launch`. Only `colcon test` selects these."""

import signal

import psutil
import pytest
from rcl_interfaces.srv import GetParameters
from std_msgs.msg import Bool
from support.graph import NodeProcess

FIRST_START_TIMEOUT_S = 600  # the first start compiles
WRAPPER_XML = """<launch>
  <let name="width" value="a variable of the including file"/>
  <group>
    <push-ros-namespace namespace="{namespace}"/>
    <include file="$(find-pkg-share sysuq_ros)/launch/demo.launch.xml">
      <arg name="namespace" value="front"/>
      <arg name="rviz" value="false"/>
      <arg name="advisory" value="false"/>
      <arg name="dashboard.history" value="20"/>
    </include>
  </group>
</launch>"""


@pytest.fixture
def start_launch(tmp_path):
    processes = []

    def start_process(*arguments):
        processes.append(NodeProcess(["ros2", "launch", "--noninteractive", *arguments], tmp_path / "launch.log"))
        return processes[-1]

    yield start_process
    for process in processes:
        process.send_signal(signal.SIGINT)
        process.wait(60)


def test_included_demo_takes_namespace_and_settings_and_restarts_pipeline(graph, start_launch, tmp_path):
    wrapper_path = tmp_path / "robot.launch.xml"
    wrapper_path.write_text(WRAPPER_XML.format(namespace=graph.namespace))
    flags = graph.collect("front/out_of_calibration", Bool)
    launch = start_launch(wrapper_path)

    def wait_for_false_flag():
        flags.clear()
        graph.wait_until(lambda: launch.poll() is not None or any(flag.data for flag in flags))
        flags.clear()
        graph.wait_until(
            lambda: launch.poll() is not None or not all(flag.data for flag in flags), timeout_s=FIRST_START_TIMEOUT_S
        )
        assert launch.poll() is None, launch.read_output()

    def get_parameter(node_name, name):
        return graph.call_service(f"front/{node_name}/get_parameters", GetParameters, names=[name]).values[0]

    wait_for_false_flag()
    graph.wait_until_active("front/dashboard")
    assert get_parameter("dashboard", "history").integer_value == 20
    assert graph.node.count_publishers("front/incursion") == 0

    (pipeline,) = (
        child
        for child in psutil.Process(launch.pid).children()
        if any(argument.endswith("/pipeline") for argument in child.cmdline())
    )
    pipeline.kill()
    wait_for_false_flag()


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["demo.launch.xml", "lacth:=true"], "did you mean 'latch'"),
        (["demo.launch.xml", "model:=other.onnx"], "model:=other.onnx has no effect"),
        (["monitor.launch.xml", "calibration:=none.json", "advisory:=false"], "advisory:=false has no effect"),
        (["monitor.launch.xml", "calibration:=none.json", "namespace:=/front"], "monitor_node exited with code 2"),
    ],
)
def test_invalid_argument_ends_launch_with_error(start_launch, arguments, expected_error):
    launch = start_launch("sysuq_ros", *arguments)
    assert launch.wait(90) == 1
    assert expected_error in launch.read_output()
