import numpy as np
import pytest
from matplotlib.path import Path
from support.runway import SQUARE

from sysuq_ros.tracking.occlusion import compute_occluded_fraction


@pytest.mark.parametrize("seed", range(20))
def test_occluded_fraction_matches_rasterization(seed):
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
    polygon = 100 + rng.uniform(20, 100, (9, 1)) * np.column_stack((np.cos(angles), np.sin(angles)))
    left, top, width = rng.integers([0, 0, 5], [200, 200, 80], (4, 3)).T
    corners = np.column_stack((left, top, left + width, np.full(4, 300.0)))

    pixels = np.indices((400, 400)).reshape(2, -1).T / 2 + 0.25
    pixels = pixels[Path(polygon).contains_points(pixels), None]
    expected = ((corners[:, :2] < pixels) & (pixels < corners[:, 2:])).all(axis=2).any(axis=1).mean()
    # A box's top edge is rounded by up to half a scan line, and no row has over three times the mean width.
    assert compute_occluded_fraction(corners, np.ones(4, bool), polygon, 0.0) == pytest.approx(expected, abs=1.5 / 256)


def test_occluded_fraction_includes_box_inside_zone():
    fraction = compute_occluded_fraction(np.array([[150.0, 130, 250, 205]]), np.ones(1, bool), SQUARE, 0.0)
    assert fraction == pytest.approx(0.25, abs=0.5 / 256)
