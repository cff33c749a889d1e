"""The static scene: terrain, the runway with its markings, taxiways, buildings and clutter."""

from dataclasses import dataclass

import cv2
import numpy as np

from sysuq_ros.core.arrays import FloatArray, RgbImage
from sysuq_ros.simulation.meshes import Mesh, build_cuboid, build_ground_quad, build_hangar, build_shelter, build_tree

RUNWAY_HALF_WIDTH_M = 22.5
RUNWAY_LENGTH_M = 2400.0
HOLD_LINE_X_M = 48.0
TAXIWAY_X_M = 105.0  # a taxiway runs parallel to the runway on each side
APRON_X_M = 150.0
TEXTURE_SIZE_PX = 1024
TEXTURE_TO_GROUND = np.array([[3.0, 0, -1536], [0, 12.0, -2200], [0, 0, 1]])  # (column, row, 1) to (x, z, 1)
WHITE = (225, 225, 220)
YELLOW = (205, 175, 50)


@dataclass(frozen=True)
class Airfield:
    terrain_texture: RgbImage
    pavement: Mesh  # in drawing order
    structures: Mesh
    crossing_z_m: FloatArray  # of each taxiway that crosses the runway
    apron_side: int  # the sign of the apron's x


def build_airfield(rng: np.random.Generator) -> Airfield:
    crossing_z_m = np.array([260, 520, 850, 1350]) + rng.uniform(-70, 70, 4)
    apron_side = int(rng.choice((-1, 1)))
    pavement = Mesh.concatenate([*_build_taxiways(rng, crossing_z_m, apron_side), *_build_runway(rng)])
    terrain_texture = _generate_terrain_texture(rng)
    structures = _build_structures(rng, crossing_z_m, apron_side)
    return Airfield(terrain_texture, pavement, structures, crossing_z_m, apron_side)


def _generate_terrain_texture(rng: np.random.Generator) -> RgbImage:
    grass_color = np.array((98, 122, 70)) + rng.uniform(0, 1) * np.array((38, 12, 14))
    texture = np.full((TEXTURE_SIZE_PX, TEXTURE_SIZE_PX, 3), grass_color, np.float32)
    field_colors = np.array([(150, 140, 90), (80, 110, 60), (120, 100, 75), (110, 135, 75), (60, 85, 55)])
    for _ in range(700):
        column, row = rng.integers(0, TEXTURE_SIZE_PX, 2)
        width, height = rng.integers((30, 12), (110, 45))
        texture[row : row + height, column : column + width] = field_colors[rng.integers(len(field_colors))]
    texture[150:410, 420:604] = grass_color  # inside the airfield's perimeter
    for grid_size, amplitude in ((48, 0.05), (200, 0.04), (600, 0.035)):
        noise = rng.standard_normal((grid_size, grid_size), np.float32)
        texture *= 1 + amplitude * cv2.resize(noise, texture.shape[:2], interpolation=cv2.INTER_CUBIC)[..., None]
    return texture.clip(0, 255).astype(np.uint8)


def _build_taxiways(rng: np.random.Generator, crossing_z_m: FloatArray, apron_side: int) -> list[Mesh]:
    concrete_color = rng.uniform(118, 150) * np.array((1, 0.99, 0.96))
    apron = build_ground_quad(
        apron_side * TAXIWAY_X_M, apron_side * (APRON_X_M + 110), 500, 1500, concrete_color * 1.08
    )
    parts = [apron]
    for z in (16, *crossing_z_m, RUNWAY_LENGTH_M - 16):
        parts.append(build_ground_quad(-TAXIWAY_X_M, TAXIWAY_X_M, z - 16, z + 16, concrete_color))
    for x in (-TAXIWAY_X_M, TAXIWAY_X_M):
        parts.append(build_ground_quad(x - 11, x + 11, 0, RUNWAY_LENGTH_M, concrete_color))
        parts.append(build_ground_quad(x - 0.1, x + 0.1, 0, RUNWAY_LENGTH_M, (concrete_color + YELLOW) / 2))
    hold_lines = [
        build_ground_quad(x - 0.5, x + 0.5, z - 16, z + 16, YELLOW)
        for z in crossing_z_m
        for x in (-HOLD_LINE_X_M, HOLD_LINE_X_M)
    ]
    return parts + hold_lines


def _build_runway(rng: np.random.Generator) -> list[Mesh]:
    half_width, length = RUNWAY_HALF_WIDTH_M, RUNWAY_LENGTH_M
    asphalt_color = rng.uniform(68, 98) * np.array((1, 1, 1.04))
    shoulder = build_ground_quad(-half_width - 4, half_width + 4, -60, length + 60, asphalt_color * 1.25)
    parts = [shoulder, build_ground_quad(-half_width, half_width, 0, length, asphalt_color)]
    for x, z, shade in rng.uniform((-17, 80, 0.6), (12, 1500, 1.7), (7, 3)):  # repairs and puddles
        parts.append(build_ground_quad(x, x + rng.uniform(3, 8), z, z + rng.uniform(20, 70), asphalt_color * shade))
    for x, z in zip(rng.normal(0, 4, 14), rng.uniform(220, 520, 14), strict=True):  # tyre marks
        parts.append(build_ground_quad(x - 0.4, x + 0.4, z, z + rng.uniform(80, 320), asphalt_color * 0.72))
    parts += [build_ground_quad(-0.35, 0.35, z, z + 30, WHITE) for z in np.arange(90, length - 60, 55)]  # centerline

    # Each marking is (left, right, near, far), and is mirrored about the centerline.
    markings = [(half_width - 0.8, half_width - 0.3, 0.0, length), (9, 17, 400, 455)]  # edge and aiming point
    markings += [(x, x + 1.5, 6, 42) for x in np.arange(2, 20, 3.3)]  # threshold
    markings += [  # touchdown zone
        (9 + 3 * bar, 10.5 + 3 * bar, z, z + 23)
        for z, bar_count in ((150, 3), (300, 3), (600, 2), (750, 1), (900, 1))
        for bar in range(bar_count)
    ]
    for side in (-1, 1):
        parts += [build_ground_quad(side * left, side * right, near, far, WHITE) for left, right, near, far in markings]
    return parts


def _build_structures(rng: np.random.Generator, crossing_z_m: FloatArray, apron_side: int) -> Mesh:
    def sample_x(min_distance_m: float, max_distance_m: float) -> float:
        return float(rng.choice((-1, 1)) * rng.uniform(min_distance_m, max_distance_m))

    parts = [
        build_shelter(rng).transform(sample_x(35, 190), rng.uniform(60, 1300), rng.uniform(-0.5, 0.5))
        for _ in range(10)
    ]
    parts += [build_hangar(rng).transform(apron_side * rng.uniform(190, 330), z) for z in range(1550, 2400, 220)]
    for _ in range(14):  # clusters of trees
        x = sample_x(280, 900)
        z = rng.uniform(300, 5500)
        parts += [build_tree(rng).transform(x + dx, z + dz) for dx, dz in rng.normal(0, (28, 40), (7, 2))]
    parts += [build_tree(rng).transform(sample_x(60, 260), rng.uniform(-500, 1200), scale=0.4) for _ in range(8)]
    hold_sign = build_cuboid(-1.4, 1.4, 0.3, 1.4, 0.3, (190, 45, 40))
    parts += [hold_sign.transform(x, z - 24) for z in crossing_z_m for x in (-HOLD_LINE_X_M, HOLD_LINE_X_M)]
    approach_light = build_cuboid(-0.25, 0.25, 0.8, 1.1, 0.2, (255, 245, 205))
    parts += [approach_light.transform(x, z) for z in range(-420, -60, 60) for x in (-3, -1, 1, 3)]
    return Mesh.concatenate(parts)
