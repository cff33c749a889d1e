import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from support.stored import STORED_DIRECTORY
from typer import Context
from typer.main import get_command

from sysuq_ros.cli.main import app

SPEC_ARGUMENTS = ("spec", "costs.csv", "--threshold", 0.5, "--alpha", 0.1)


def describe_parameters(command, prefix="sysuq"):
    """Yield one line per parameter of `command` and its subcommands, with all that a script may rely on."""
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from describe_parameters(subcommand, f"{prefix} {name}")
    position = 0
    for parameter in command.get_params(Context(command)):
        is_argument = parameter.param_type_name == "argument"
        position += is_argument
        words = [prefix, f"#{position}" if is_argument else "/".join(parameter.opts + parameter.secondary_opts)]
        if getattr(parameter, "is_flag", False):
            words.append("boolean")
        elif parameter.default is not None:
            words.append(f"default={parameter.default}")
        if parameter.required:
            words.append("required")
        if parameter.multiple or parameter.nargs == -1:
            words.append("repeatable")
        yield " ".join(words)


def test_released_parameters_are_unchanged():
    released = (Path(__file__).parent / "released_parameters.txt").read_text().splitlines()
    assert sorted(describe_parameters(get_command(app))) == released


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ((*SPEC_ARGUMENTS, "--start", 5), "--start"),
        ((*SPEC_ARGUMENTS, "--tracker", "histogram"), "--tracker"),
        (("check", STORED_DIRECTORY / "contract-1.json", "costs.csv", "--model", "new.onnx"), "--model"),
        (("monitor", "costs.csv", "--calibration", "calibration.json", "--onset", 5), "--perturb"),
        (("simulate", "out", "--landing", "noon_clear", "--every", 99, "--skip", 5), "--training"),
        (("eurosat", "data", "--scratch", "densenet"), "'densenet161'"),
        (("evaluate", "driving.yaml", "--no-sweep"), "sweep"),
        (("evaluate", "driving.yaml", "--start", 5), "--start"),
        (("evaluate", "driving.yaml", "scenes", "extra_directory"), "extra_directory"),
    ],
)
def test_ineffective_argument_is_rejected(sysuq, arguments, expected_text):
    Path("costs.csv").write_text("cost,l\n0,0\n")
    Path("driving.yaml").write_text("system: driving")
    sysuq(*arguments, error=expected_text)


def test_help_lists_every_command_once_by_job(sysuq):
    commands_text = sysuq("--help").out.partition("Test a detector:")[2]
    names = re.findall(r"(?m)^  (\w+)  ", commands_text)
    assert names[:3] == ["evaluate", "compare", "tune"]
    assert sorted(names) == sorted(get_command(app).commands)


def test_repeated_shared_flag_is_rejected(sysuq):
    sysuq("evaluate", "flight", "--start", 1, "--start", 2, error="--start was given 2 times")


def test_eurosat_rejects_logits_that_are_not_npz(sysuq):
    for class_name in "ab":
        Path("data", class_name).mkdir(parents=True)
        cv2.imwrite(f"data/{class_name}/0.png", np.zeros((8, 8, 3), np.uint8))
    np.save("logits.npy", np.zeros((2, 2)))
    sysuq("eurosat", "data", "--stored", "logits.npy", error=".npz")
