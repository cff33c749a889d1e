"""Real nodes in their own processes, and a probe node in this one that talks to them over DDS on loopback."""

import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState, GetState
from rcl_interfaces.srv import SetParameters
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import Parameter
from rclpy.time import Time

from sysuq_ros.ros.diagnostics import OK
from sysuq_ros.ros.qos import create_qos_profile

DISCOVERY_REPORT_COUNT = 10
ACTION_PERIOD_S = 0.1


def format_parameter_arguments(parameters):
    return [argument for name, value in parameters.items() for argument in ("-p", f"{name}:={value}")]


class NodeProcess(subprocess.Popen):
    def __init__(self, command, log_path):
        self._log_path = log_path
        self.may_fail = False  # set it before an expected exit with an error
        with log_path.open("w") as log_file:
            environment = os.environ | {"ROS_LOG_DIR": str(log_path.parent)}
            super().__init__(command, stdout=log_file, stderr=log_file, env=environment)

    def read_output(self):
        return self._log_path.read_text()


class Graph:
    def __init__(self, log_directory):
        rclpy.init(args=[])
        self.namespace = f"t{uuid.uuid4().hex[:8]}"
        self.node = rclpy.create_node("probe", namespace=self.namespace)
        self.executor = SingleThreadedExecutor()
        self.executor.add_node(self.node)
        self.processes = []
        self.statuses = {}
        self._status_stamps_ns = {}
        self._log_directory = log_directory
        self.node.create_subscription(DiagnosticArray, "/diagnostics", self._record_statuses, 50)

    def start(self, executable, *ros_arguments, **parameters):
        command = [Path(sys.executable).with_name(executable), "--ros-args", *ros_arguments]
        command += ["-r", f"__ns:=/{self.namespace}", *format_parameter_arguments(parameters)]
        self.processes.append(NodeProcess(command, self._log_directory / f"{len(self.processes)}.log"))
        return self.processes[-1]

    def collect(self, topic, message_type, raw=False):
        """Return a list that gains each message on `topic`."""
        messages = []
        self.node.create_subscription(message_type, topic, messages.append, create_qos_profile(lossless=True), raw=raw)
        return messages

    def create_publisher(self, topic, message_type, reliable=True):
        return self.node.create_publisher(message_type, topic, create_qos_profile(lossless=reliable, reliable=reliable))

    def wait_until(self, condition, action=None, timeout_s=300):
        """Spin until `condition()` is true, and call `action` at 10 Hz. Fail if a node exits with an error."""
        deadline = time.monotonic() + timeout_s
        next_action_at = 0
        while not condition():
            has_crashed = any((process.poll() or 0) > 0 and not process.may_fail for process in self.processes)
            assert time.monotonic() < deadline and not has_crashed, self._describe()
            if action and time.monotonic() > next_action_at:
                next_action_at = time.monotonic() + ACTION_PERIOD_S
                action()
            self.executor.spin_once(0.02)

    def spin_for(self, duration_s, action=None):
        end_time = time.monotonic() + duration_s
        self.wait_until(lambda: time.monotonic() > end_time, action)

    def wait_for_status(self, name, level, text="", action=None):
        """Wait for a matching status that was published after this call, and return its values."""
        start_ns = time.time_ns()

        def is_reported():
            if self._status_stamps_ns.get(name, 0) <= start_ns:
                return False
            return self.statuses[name].level == level and text in self.statuses[name].message

        self.wait_until(is_reported, action)
        return {pair.key: pair.value for pair in self.statuses[name].values}

    def wait_until_active(self, *node_names):
        for node_name in node_names:
            self.wait_for_status(f"{node_name}: lifecycle", OK)

    def wait_for_discovery(self, node_names, publishers):
        """Wait until `publishers` have matched every subscriber, and the nodes have had time to match each other.

        A match between two other processes cannot be observed. So each node must publish ten more reports after all
        are active, which unlike a fixed delay takes longer on a loaded machine.
        """
        self.wait_until_active(*node_names)
        for _ in range(DISCOVERY_REPORT_COUNT):
            start_ns = time.time_ns()
            self.wait_until(lambda start_ns=start_ns: self._get_reporting_nodes(start_ns) >= set(node_names))
        for publisher in publishers:
            self.wait_until(
                lambda publisher=publisher: (
                    0 < publisher.get_subscription_count() == self.node.count_subscribers(publisher.topic_name)
                )
            )

    def call_service(self, service, service_type, **request):
        """Send the request until one is answered, since a response is lost before the server has found the client."""
        client = self.node.create_client(service_type, service)
        self.wait_until(client.service_is_ready)
        futures = []
        self.wait_until(
            lambda: any(future.done() for future in futures),
            lambda: futures.append(client.call_async(service_type.Request(**request))),
        )
        self.node.destroy_client(client)
        return next(future.result() for future in futures if future.done())

    def set_parameter(self, node_name, name, value):
        parameters = [Parameter(name, value=value).to_parameter_msg()]
        return self.call_service(f"{node_name}/set_parameters", SetParameters, parameters=parameters).results[0]

    def get_state(self, node_name):
        return self.call_service(f"{node_name}/get_state", GetState).current_state.label

    def change_state(self, node_name, label):
        """Request one transition, and return whether it succeeded."""
        client = self.node.create_client(ChangeState, f"{node_name}/change_state")
        self.wait_until(client.service_is_ready)
        # A transition cannot be repeated, so an unknown one shows first that responses arrive.
        futures = []
        self.wait_until(
            lambda: any(future.done() for future in futures),
            lambda: futures.append(client.call_async(ChangeState.Request(transition=Transition(label="none")))),
        )
        future = client.call_async(ChangeState.Request(transition=Transition(label=label)))
        self.wait_until(future.done)
        self.node.destroy_client(client)
        return future.result().success

    def close(self):
        running_processes = [process for process in self.processes if process.poll() is None]
        for process in running_processes:
            process.terminate()
        try:
            exit_statuses = [process.wait(30) for process in running_processes]
        finally:
            for process in running_processes:
                process.kill()
            self.node.destroy_node()
            rclpy.shutdown()
        assert not any("Traceback" in process.read_output() for process in self.processes), self._describe()
        assert not any(exit_statuses), self._describe()

    def _record_statuses(self, report):
        statuses = {
            status.name.removeprefix(f"{self.namespace}/"): status
            for status in report.status
            if status.name.startswith(f"{self.namespace}/")
        }
        self.statuses |= statuses
        self._status_stamps_ns |= dict.fromkeys(statuses, Time.from_msg(report.header.stamp).nanoseconds)

    def _get_reporting_nodes(self, start_ns):
        return {name.partition(":")[0] for name, stamp_ns in self._status_stamps_ns.items() if stamp_ns > start_ns}

    def _describe(self):
        status_lines = [f"{name}: {status.level[0]} {status.message}" for name, status in self.statuses.items()]
        return "\n".join([*(process.read_output() for process in self.processes), *status_lines])
