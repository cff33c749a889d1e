"""Render the scene with the painter's algorithm, supersampling and atmospheric haze."""

from typing import cast

import cv2
import numpy as np

from sysuq_ros.core.arrays import FloatArray, RgbImage
from sysuq_ros.core.jit import jit
from sysuq_ros.simulation.airfield import TEXTURE_TO_GROUND, Airfield
from sysuq_ros.simulation.camera import FOCAL_LENGTH_PX, IMAGE_HEIGHT_PX, IMAGE_WIDTH_PX, CameraPose
from sysuq_ros.simulation.meshes import Mesh

SUPERSAMPLING = 2
BORDER_PX = 16  # fills the corners of the image after the roll
CANVAS_SIZE = (SUPERSAMPLING * (IMAGE_WIDTH_PX + 2 * BORDER_PX), SUPERSAMPLING * (IMAGE_HEIGHT_PX + 2 * BORDER_PX))
CANVAS_OFFSET = SUPERSAMPLING * BORDER_PX - 0.5
IMAGE_TO_CANVAS = np.array([[SUPERSAMPLING, 0, CANVAS_OFFSET], [0, SUPERSAMPLING, CANVAS_OFFSET], [0, 0, 1]])
NEAR_PLANE_M = 40.0
MAX_HAZE_DISTANCE_M = 27_000.0
HAZE_COLOR = np.array((200.0, 208, 216))
SKY_COLOR = np.array((135.0, 172, 220))
SUBPIXEL_BITS = 4


@jit
def _apply_haze(canvas: RgbImage, transmissions: FloatArray, airlights: FloatArray) -> None:
    """Apply Koschmieder's law to each row, in fixed point: color * transmission + airlight * (1 - transmission)."""
    for row in range(canvas.shape[0]):
        transmission = int(256 * transmissions[row])
        red = int((256 - transmission) * airlights[row, 0])
        green = int((256 - transmission) * airlights[row, 1])
        blue = int((256 - transmission) * airlights[row, 2])
        for column in range(canvas.shape[1]):
            canvas[row, column, 0] = (canvas[row, column, 0] * transmission + red) >> 8
            canvas[row, column, 1] = (canvas[row, column, 1] * transmission + green) >> 8
            canvas[row, column, 2] = (canvas[row, column, 2] * transmission + blue) >> 8


def render_scene(airfield: Airfield, objects: Mesh, pose: CameraPose, visibility_m: float) -> RgbImage:
    """Return the image of `objects` on the ground of `airfield`, before exposure and sensor noise."""
    homography = IMAGE_TO_CANVAS @ pose.compute_ground_homography() @ TEXTURE_TO_GROUND
    terrain = cv2.warpPerspective(airfield.terrain_texture, homography, CANVAS_SIZE, borderValue=(85, 105, 70))
    canvas = cast(RgbImage, terrain)
    pavement_faces = airfield.pavement.faces.copy()
    pavement_faces[..., 2] = np.maximum(pavement_faces[..., 2], pose.position[2] + NEAR_PLANE_M)
    _rasterize_faces(canvas, pose, pavement_faces, airfield.pavement.colors)

    below_horizon_px = (np.arange(CANVAS_SIZE[1]) + 0.5) / SUPERSAMPLING - BORDER_PX - pose.principal_point[1]
    distances = np.minimum(FOCAL_LENGTH_PX * pose.position[1] / np.maximum(below_horizon_px, 1e-3), MAX_HAZE_DISTANCE_M)
    sky_weights = np.clip(-below_horizon_px / 90, 0, 1)[:, None] * min(visibility_m / 25_000, 1)
    ground_transmissions = np.exp(-3 * distances / visibility_m) * (below_horizon_px > 0)
    _apply_haze(canvas, ground_transmissions, HAZE_COLOR + sky_weights * (SKY_COLOR - HAZE_COLOR))

    depths = objects.faces[..., 2].mean(axis=1) - pose.position[2]
    order = np.argsort(-depths, kind="stable")
    order = order[depths[order] > NEAR_PLANE_M]
    transmissions = np.exp(-3 * depths[order, None] / visibility_m)
    hazy_colors = objects.colors[order] * transmissions + HAZE_COLOR * (1 - transmissions)
    _rasterize_faces(canvas, pose, objects.faces[order], hazy_colors)

    image = cv2.resize(canvas, None, fx=1 / SUPERSAMPLING, fy=1 / SUPERSAMPLING, interpolation=cv2.INTER_AREA)
    roll = pose.roll_transform.copy()
    roll[:, 2] += roll[:, :2] @ np.full(2, 0.5 - BORDER_PX) - 0.5  # OpenCV's integer coordinates are pixel centers
    image_size = (IMAGE_WIDTH_PX, IMAGE_HEIGHT_PX)
    return cast(RgbImage, cv2.warpAffine(image, roll, image_size, borderMode=cv2.BORDER_REPLICATE))


def _rasterize_faces(canvas: RgbImage, pose: CameraPose, faces: FloatArray, colors: FloatArray) -> None:
    polygons = SUPERSAMPLING * pose.project_without_roll(faces) + CANVAS_OFFSET
    is_visible = ((polygons.max(axis=1) > 0) & (polygons.min(axis=1) < CANVAS_SIZE)).all(axis=1)
    fixed_point_polygons = (polygons[is_visible] * 2**SUBPIXEL_BITS).round().astype(np.int32)
    for polygon, color in zip(fixed_point_polygons, colors[is_visible].tolist(), strict=True):
        cv2.fillConvexPoly(canvas, polygon, color, cv2.LINE_8, SUBPIXEL_BITS)
