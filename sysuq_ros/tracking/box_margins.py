"""How far an object's ground contact may lie from the edges of its track's box."""

import numpy as np
from pydantic import Field

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.settings import Settings

EDGE_NAMES = ("left", "right", "bottom")  # the top edge has no part in a contact
FIXED_MARGIN_PX = 2.0  # without fitted margins


class BoxMargins(Settings):
    """Each margin is a ratio to the box's side plus `size_offset`: the width for left and right, else the height."""

    left: float = Field(ge=0, le=10)
    right: float = Field(ge=0, le=10)
    bottom: float = Field(ge=0, le=10)
    size_offset: float = Field(ge=0, le=1000)  # in pixels; the error of a tiny box does not shrink with it
    confidence: float = Field(gt=0, lt=1)  # the pooled coverage that each margin was fitted for

    @property
    def ratios(self) -> FloatArray:
        return np.array((self.left, self.right, self.bottom))


def create_margin_table(margins: BoxMargins | None) -> FloatArray:
    """Return for each of EDGE_NAMES the margin of a box of size 0 in pixels, and its growth per pixel of size."""
    if margins is None:
        return np.array([(FIXED_MARGIN_PX, 0.0)] * len(EDGE_NAMES))
    return np.column_stack((margins.ratios * margins.size_offset, margins.ratios))
