"""A Fast DDS profile with a shared-memory segment that is large enough for the images that a process publishes."""

import os
from collections.abc import Mapping
from pathlib import Path

PROFILE_PATH = Path(__file__).parents[1] / "nodes" / "fastdds.xml"
FAST_DDS_2_DISTRIBUTIONS = ("humble", "jazzy")  # these read only the first name of each pair below
PROFILE_VARIABLES = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE")
DEFAULT_PROFILE_FILES = ("DEFAULT_FASTRTPS_PROFILES.xml", "DEFAULT_FASTDDS_PROFILES.xml")  # in the working directory


def get_transport_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add to a publisher's `environment`: none if the user chose a profile or transports."""
    if environment.get("ROS_DISTRO") in FAST_DDS_2_DISTRIBUTIONS:
        variables = list(PROFILE_VARIABLES[:1])
        default_file = DEFAULT_PROFILE_FILES[0]
    else:  # Fast DDS 3 still reads the old variable, with a warning
        variables = list(PROFILE_VARIABLES)
        default_file = DEFAULT_PROFILE_FILES[1]
    if any(map(environment.get, (*variables, "FASTDDS_BUILTIN_TRANSPORTS"))) or Path(default_file).exists():
        return {}
    return {variables[-1]: str(PROFILE_PATH)}


def configure_transport() -> None:
    """Select the profile for this process. Call it before `rclpy.init`."""
    os.environ.update(get_transport_environment(os.environ))
