"""Draw a health map over its image, and the maps of a recording over time."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.monitor.reading import HealthMap
from sysuq_ros.reports.style import create_figure, render_png

BLIND_COLOUR = (255, 0, 160)  # magenta, which neither a scene nor a box has
MAX_OPACITY = 0.45
FADE_RANGE = 0.15  # of health under the limit, over which the tint reaches MAX_OPACITY
STRIP_MAP_COUNT = 8


def draw_health_map(image: RgbImage, health_map: HealthMap, limit: float) -> RgbImage:
    """Return a copy of `image` in which the cells under `limit` are tinted and outlined."""
    if health_map.min() >= limit:
        return image.copy()
    health = cv2.resize(health_map, image.shape[1::-1])
    opacity = (MAX_OPACITY * np.clip((limit - health) / FADE_RANGE, 0, 1)).astype(np.float32)
    tint = np.repeat(np.full_like(image[:1], BLIND_COLOUR), len(image), axis=0)
    result: Any = cv2.blendLinear(tint, image, opacity, 1 - opacity)
    contours, _ = cv2.findContours((health < limit).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(result, contours, -1, BLIND_COLOUR)
    return np.asarray(result, np.uint8)


def render_map_strip(health_maps: Mapping[int, HealthMap]) -> bytes:
    """Return a PNG of the mean map in each of equal ranges of frames. `health_maps` is keyed by frame index."""
    frame_ranges = np.array_split(list(health_maps), min(STRIP_MAP_COUNT, len(health_maps)))
    figure, panels = create_figure(len(frame_ranges), 1.5)
    figure.subplots_adjust(right=0.96, bottom=0.08, wspace=0.06)
    for panel, frames in zip(panels, frame_ranges, strict=True):
        mean_map = sum(health_maps[frame] for frame in frames.tolist()) / len(frames)
        plotted = panel.imshow(mean_map, cmap="magma", vmin=0, vmax=1)
        panel.set_title(f"{frames[0]} to {frames[-1]}", fontsize=9)
        panel.set_axis_off()
    figure.colorbar(plotted, ax=panels, fraction=0.02, pad=0.01, aspect=8, ticks=(0, 0.5, 1))
    return render_png(figure)
