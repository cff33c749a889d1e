"""Build type support for vision_msgs or yolo_msgs from messages/definitions.py, into an environment of ROS wheels.

Usage: python scripts/build_messages.py PACKAGE

It needs a C++ compiler. With a real ROS install, use the real package instead.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy

from sysuq_ros.messages.definitions import PACKAGES

PACKAGE_XML = """<package format="3"><name>NAME</name><version>0.0.0</version>
<description>Type support for tests</description><license>Apache-2.0</license>
<maintainer email="maintainers@example.org">The sysuq_ros maintainers</maintainer>
<buildtool_depend>ament_cmake</buildtool_depend><depend>std_msgs</depend><depend>geometry_msgs</depend>
<member_of_group>rosidl_interface_packages</member_of_group></package>"""
CMAKE_LISTS = """cmake_minimum_required(VERSION 3.20)
project(NAME)
foreach(package ament_cmake rosidl_default_generators std_msgs geometry_msgs)
  find_package(${package} REQUIRED)
endforeach()
file(GLOB messages RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} msg/*.msg)
rosidl_generate_interfaces(NAME ${messages} DEPENDENCIES std_msgs geometry_msgs)
ament_package()
"""


def fix_include_paths(prefix: Path) -> None:
    """Replace the build machine's include directories in the wheels' CMake files with this environment's."""
    for file in (prefix / "share").rglob("*.cmake"):
        text = original = file.read_text()
        text = re.sub(r'/opt/python/[^;"]*/include/python[^;"]*', sysconfig.get_path("include"), text)
        text = re.sub(r'/opt/python/[^;"]*/numpy/_?core/include', numpy.get_include(), text)
        if text != original:
            file.write_text(text)


def build_package(package: str, prefix: Path, source_directory: Path) -> None:
    (source_directory / "msg").mkdir()
    for name, fields in PACKAGES[package].items():
        (source_directory / f"msg/{name}.msg").write_text("\n".join(fields) + "\n")
    (source_directory / "package.xml").write_text(PACKAGE_XML.replace("NAME", package))
    (source_directory / "CMakeLists.txt").write_text(CMAKE_LISTS.replace("NAME", package))
    environment = os.environ | {"AMENT_PREFIX_PATH": str(prefix), "CMAKE_PREFIX_PATH": str(prefix)}
    configure_options = ["-B", "build", f"-DCMAKE_INSTALL_PREFIX={prefix}", f"-DPython3_EXECUTABLE={sys.executable}"]
    for arguments in ([*configure_options, "-DBUILD_TESTING=OFF"], ["--build", "build", "-j2"], ["--install", "build"]):
        result = subprocess.run(
            [prefix / "bin/cmake", *arguments], cwd=source_directory, env=environment, capture_output=True, text=True
        )
        if result.returncode:
            sys.exit(result.stdout[-3000:] + result.stderr[-3000:])


if __name__ == "__main__":
    fix_include_paths(Path(sys.prefix))
    with tempfile.TemporaryDirectory() as temporary_directory:
        build_package(sys.argv[1], Path(sys.prefix), Path(temporary_directory))
