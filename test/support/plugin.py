"""A third-party package that provides the perturbation `dim` as an entry point."""

from pathlib import Path

SOURCE = """
import numpy as np
from sysuq_ros import perturbation_kind

def compute_offset(amount):
    return round(amount * {gain})

@perturbation_kind(unit="grey levels lost", limits=(0, 200), looks="dim")
def dim(image, amount, rng):
    return np.clip(image.astype(int) - compute_offset(amount), 0, 255).astype(np.uint8)
"""


def install_plugin(site_directory, gain=1):
    """Write the files that pip would install, and return the directory that the caller must add to `sys.path`."""
    metadata_directory = Path(site_directory) / "my_faults-1.dist-info"
    metadata_directory.mkdir(parents=True, exist_ok=True)
    (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: my-faults\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text("[sysuq_ros.perturbations]\ndim = my_faults:dim\n")
    (Path(site_directory) / "my_faults.py").write_text(SOURCE.format(gain=gain))
    return Path(site_directory).absolute()
