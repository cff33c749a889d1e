"""Read the arguments of the shipped launch files without `launch`, which has no wheel."""

import ast
import re
from xml.etree import ElementTree

from support.manual import REPOSITORY_ROOT

LAUNCH_DIRECTORY = REPOSITORY_ROOT / "launch"


def parse_launch_file(name):
    return ElementTree.parse(LAUNCH_DIRECTORY / f"{name}.launch.xml").getroot()


def read_argument_defaults(path):
    """Return the default of each argument of the launch file at `path`, or None where it has none."""
    if path.suffix == ".xml":
        return {element.get("name"): element.get("default") for element in ElementTree.parse(path).findall("arg")}
    (names,) = re.findall(r"^ARGUMENTS = (.+)", path.read_text(), re.MULTILINE)
    return dict.fromkeys(ast.literal_eval(names))


def create_arguments(name, **values):
    """Return every argument of NAME.launch.xml: `values`, and the defaults of the others."""
    arguments = {"model": "model.onnx", "calibration": "calibration.json"} | values
    for argument, default in read_argument_defaults(LAUNCH_DIRECTORY / f"{name}.launch.xml").items():
        arguments.setdefault(argument, re.sub(r"\$\(var (\w+)\)", lambda match: arguments[match[1]], default or ""))
    return arguments
