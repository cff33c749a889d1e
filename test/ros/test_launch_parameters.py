import signal
import subprocess
import sys

import pytest
import yaml
from support.launch_arguments import create_arguments
from support.manual import REPOSITORY_ROOT

from sysuq_ros import InputError
from sysuq_ros.ros.launch_parameters import ANY_NODE, add_settings, check_argument_applied, create_process_parameters
from sysuq_ros.ros.supervision import check_exit_code, check_parameter_file

PIPELINE_PATH = "/ws/install/sysuq_ros/lib/sysuq_ros/pipeline"
PARAMETER_NAMES = {
    "detector": ["timeout", "classes"],
    "monitor": ["timeout", "latch"],
    "tracker": ["timeout", "advisory"],
    "dashboard": ["timeout", "width"],
    "recorder": ["timeout", "before"],
}


def create_onboard_parameters(settings=None, **arguments):
    processes = create_process_parameters("pipeline", create_arguments("onboard", **arguments))
    add_settings(processes.values(), settings or {}, PARAMETER_NAMES, ["camera"])
    return processes


def test_launch_modules_import_no_pip_package():
    code = (
        "import sys, yaml; modules_before = set(sys.modules);"
        "from sysuq_ros.ros import launch_parameters, replay, supervision, transport;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - modules_before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["sysuq_ros"]


def test_pipeline_requires_monitor():
    assert create_onboard_parameters()["pipeline"].shared_values["monitor"] == "required"


@pytest.mark.parametrize(("text", "expected"), [("", None), ("false", False), ("True", True), ("0", False)])
def test_advisory_argument_overrides_file_only_if_given(text, expected):
    assert create_onboard_parameters(advisory=text)["pipeline"].shared_values.get("advisory") is expected


def test_observers_are_not_lossless_and_have_their_own_age_check():
    processes = create_onboard_parameters(lossless="true", recorder="true", watchers_check_age="false", recordings="1")
    expected = {"lossless": False, "check_age": False, "use_sim_time": False}
    assert processes["dashboard_node"].shared_values == expected
    assert processes["recorder_node"].shared_values == expected | {"folder": "1"}
    assert {"lossless": True, "check_age": True}.items() <= processes["pipeline"].shared_values.items()


@pytest.mark.parametrize(("name", "executable"), [("onboard", "pipeline"), ("monitor", "monitor_node")])
def test_clock_arguments_reach_every_process(name, executable):
    arguments = create_arguments(name, recorder="true", check_age="false", use_sim_time="true")
    for process in create_process_parameters(executable, arguments, has_simulator=True).values():
        assert {"check_age": False, "use_sim_time": True}.items() <= process.shared_values.items()


def test_invalid_boolean_argument_is_rejected():
    with pytest.raises(InputError, match="advisory:=maybe is not a boolean"):
        create_onboard_parameters(advisory="maybe")


def test_setting_reaches_only_processes_that_read_it():
    processes = create_onboard_parameters({"latch": "true", "width": "640", "timeout": "2.5"})
    pipeline_values, dashboard_values = (process.shared_values for process in processes.values())
    assert [pipeline_values.get(name) for name in ("latch", "width", "timeout")] == [True, None, 2.5]
    assert [dashboard_values.get(name) for name in ("latch", "width", "timeout")] == [None, 640, 2.5]


def test_setting_with_node_name_is_written_after_shared_values():
    qos_name = "qos_overrides./image.subscription.depth"
    pipeline = create_onboard_parameters({"tracker.timeout": "2", f"tracker.{qos_name}": "1"})["pipeline"]
    sections = yaml.safe_load(pipeline.format_yaml())
    assert list(sections) == [ANY_NODE, f"{ANY_NODE}/tracker"]
    assert sections[f"{ANY_NODE}/tracker"]["ros__parameters"] == {"timeout": 2, qos_name: 1}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("car,truck", "car,truck"),
        ("[car, truck]", ["car", "truck"]),
        ("[1, 2.5]", [1.0, 2.5]),
        ("[]", ""),
        ("'1'", "1"),
        ("a: b", "a: b"),
        ("a #b", "a #b"),
        ("[a, 1]", "[a, 1]"),
        ("[a", "[a"),
        ("2027-13-45", "2027-13-45"),
    ],
)
def test_setting_value_becomes_ros_parameter_type(text, expected):
    sections = yaml.safe_load(create_onboard_parameters({"classes": text})["pipeline"].format_yaml())
    assert repr(sections[ANY_NODE]["ros__parameters"]["classes"]) == repr(expected)


@pytest.mark.parametrize(
    ("key", "expected_error"),
    [
        ("lacth", "unknown launch argument 'lacth': did you mean 'latch'"),
        ("camra", "unknown launch argument 'camra': did you mean 'camera'"),
        ("traker.timeout", "unknown node 'traker' .* did you mean 'tracker'"),
        ("tracker.latch", "unknown parameter 'latch' in the launch argument 'tracker.latch'"),
        ("before", "before:=1 has no effect: it is a parameter of the recorder"),
        ("recorder.timeout", "recorder.timeout:=1 has no effect"),
        ("qos_overrides./image.subscription.depth", "names no node: write NODE.qos_overrides"),
    ],
)
def test_setting_without_effect_is_rejected(key, expected_error):
    with pytest.raises(InputError, match=expected_error):
        create_onboard_parameters({key: "1"})


def test_argument_that_launch_file_replaces_is_rejected():
    check_argument_applied("use_sim_time", "True", "true", "replay.launch.xml")
    with pytest.raises(InputError, match="use_sim_time:=false has no effect"):
        check_argument_applied("use_sim_time", "false", "true", "replay.launch.xml")


@pytest.mark.parametrize("command", [[PIPELINE_PATH, "--ros-args"], ["nice", PIPELINE_PATH]])
def test_exit_for_invalid_settings_ends_launch(command):
    with pytest.raises(InputError, match="pipeline exited with code 2"):
        check_exit_code(command, 2)


@pytest.mark.parametrize("exit_code", [0, 1, -signal.SIGKILL])
def test_other_exit_code_leaves_launch_running(exit_code):
    check_exit_code([PIPELINE_PATH], exit_code)


def test_exit_of_other_package_leaves_launch_running():
    check_exit_code(["/ws/install/other/lib/other/pipeline", "--ros-args", "--params-file", f"{PIPELINE_PATH}.yaml"], 2)


def test_missing_parameter_file_is_rejected(tmp_path):
    check_parameter_file(str(REPOSITORY_ROOT / "config/onboard.yaml"))
    with pytest.raises(InputError, match=r"none\.yaml does not exist"):
        check_parameter_file(str(tmp_path / "none.yaml"))
