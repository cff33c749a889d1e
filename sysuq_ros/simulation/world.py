"""One simulated landing: the image, ground truth and runway outline of each frame, as functions of the frame index."""

from typing import cast

import cv2
import numpy as np

from sysuq_ros.core.arrays import FloatArray, RgbImage
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.messages.images import LazyImage, encode_image_file
from sysuq_ros.simulation.airfield import RUNWAY_HALF_WIDTH_M, RUNWAY_LENGTH_M, build_airfield
from sysuq_ros.simulation.camera import IMAGE_HEIGHT_PX, IMAGE_WIDTH_PX, ApproachTrajectory, BandLimitedNoise
from sysuq_ros.simulation.landings import FRAME_RATE_HZ, Landing
from sysuq_ros.simulation.meshes import Mesh
from sysuq_ros.simulation.renderer import render_scene
from sysuq_ros.simulation.traffic import ACTOR_CLASSES, build_actors

LABEL_CLASSES = (*ACTOR_CLASSES, "ignore")
# A box below either limit is labelled "ignore".
MIN_BOX_SIDE_PX = 2.5
MIN_VISIBLE_FRACTION = 0.6
RUNWAY_CORNERS = np.array(
    [
        (-RUNWAY_HALF_WIDTH_M, 0, 0),
        (RUNWAY_HALF_WIDTH_M, 0, 0),
        (RUNWAY_HALF_WIDTH_M, 0, RUNWAY_LENGTH_M),
        (-RUNWAY_HALF_WIDTH_M, 0, RUNWAY_LENGTH_M),
    ]
)
LOW_SUN_TINT = np.array((0.14, -0.03, -0.2))  # the relative RGB gain at a warmth of 1
JPEG_QUALITY = 85


class World:
    def __init__(self, landing: Landing) -> None:
        rng = np.random.default_rng(landing.seed)
        self.landing = landing
        self._airfield = build_airfield(rng)
        self.actors = build_actors(rng, landing, self._airfield)
        self._trajectory = ApproachTrajectory(rng, landing.shake_px)
        self._illumination_noise = BandLimitedNoise(rng, 1, 0.02, 0.15)
        sun_vector = np.array([rng.uniform(-1, 1), 1.1 - 0.8 * landing.warmth, -0.7])
        self._sun_direction = sun_vector / np.linalg.norm(sun_vector)
        self._structures = self._airfield.structures.apply_lighting(self._sun_direction)
        # The sensor noise of each frame is a slice of this buffer, at a random offset.
        noise = landing.noise_std * rng.standard_normal(4 * IMAGE_HEIGHT_PX * IMAGE_WIDTH_PX * 3)
        self._noise_buffer = noise.round().astype(np.int8)

    def render_image(self, frame_index: int) -> RgbImage:
        time_s = frame_index / FRAME_RATE_HZ
        landing = self.landing
        actor_mesh = Mesh.concatenate([actor.get_world_mesh(time_s) for actor in self.actors])
        objects = Mesh.concatenate([self._structures, actor_mesh.apply_lighting(self._sun_direction)])
        image = render_scene(self._airfield, objects, self._trajectory.get_pose(time_s), landing.visibility_m)
        illumination = landing.illumination * (1 + 0.08 * self._illumination_noise(time_s)[0])
        channel_gains = illumination * (1 + landing.warmth * LOW_SUN_TINT)
        offset = np.random.default_rng((landing.seed, frame_index)).integers(len(self._noise_buffer) - image.size)
        noise = self._noise_buffer[offset : offset + image.size].reshape(image.shape)
        return cast(RgbImage, cv2.add(cv2.transform(image, np.diag(channel_gains)), noise, dtype=cv2.CV_8U))

    def get_ground_truth(self, frame_index: int) -> Boxes:
        """Return the boxes of one frame, with 0 in their `frame` column."""
        time_s = frame_index / FRAME_RATE_HZ
        pose = self._trajectory.get_pose(time_s)
        labelled_actors = [actor for actor in self.actors if actor.class_name]
        vertices = [pose.project(actor.get_world_mesh(time_s).faces.reshape(-1, 3)) for actor in labelled_actors]
        full_corners = np.array([(*points.min(axis=0), *points.max(axis=0)) for points in vertices])
        corners = full_corners.clip(0, (IMAGE_WIDTH_PX, IMAGE_HEIGHT_PX) * 2)
        sizes = corners[:, 2:] - corners[:, :2]
        visible_fractions = sizes.prod(axis=1) / (full_corners[:, 2:] - full_corners[:, :2]).prod(axis=1)
        is_detectable = (sizes.min(axis=1) >= MIN_BOX_SIDE_PX) & (visible_fractions >= MIN_VISIBLE_FRACTION)
        class_indices = [LABEL_CLASSES.index(actor.class_name) for actor in labelled_actors]
        boxes = Boxes.from_columns(
            np.zeros(len(corners)),
            corners,
            label=np.where(is_detectable, class_indices, LABEL_CLASSES.index("ignore")),
            id=np.arange(len(corners)) + 1,
            classes=LABEL_CLASSES,
        )
        return boxes[sizes.min(axis=1) > 0.01]

    def get_runway_outline(self, frame_index: int) -> FloatArray:
        return self._trajectory.get_pose(frame_index / FRAME_RATE_HZ).project(RUNWAY_CORNERS)


def render_jpeg(world: World, frame_index: int) -> LazyImage:
    """Return a frame with the JPEG compression of the simulated camera."""
    file_bytes = encode_image_file(world.render_image(frame_index), ".jpg", JPEG_QUALITY)
    return LazyImage.from_file_bytes(file_bytes, world.landing.name)
