"""Meshes of flat-shaded quadrilaterals. Each object stands on the origin and faces +x."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from sysuq_ros.core.arrays import FloatArray

PALETTE = np.array([(235, 235, 230), (230, 190, 30), (200, 50, 35), (230, 120, 30), (60, 90, 150), (110, 120, 110)])
DARK_COLOR = (32, 32, 34)
GLASS_COLOR = (45, 60, 75)
FUSELAGE_COLOR = (232, 234, 238)
WING_COLOR = (190, 194, 200)


@dataclass(frozen=True)
class Mesh:
    faces: FloatArray  # face x vertex x (x, y, z)
    colors: FloatArray  # face x RGB

    @classmethod
    def from_faces(cls, faces: ArrayLike, color: ArrayLike) -> "Mesh":
        vertices = np.asarray(faces, np.float64).reshape(-1, 4, 3)
        return cls(vertices, np.tile(np.asarray(color, np.float64), (len(vertices), 1)))

    @classmethod
    def concatenate(cls, parts: Sequence["Mesh"]) -> "Mesh":
        return cls(np.concatenate([part.faces for part in parts]), np.concatenate([part.colors for part in parts]))

    def transform(self, x: float, z: float, heading: float = 0.0, y: float = 0.0, scale: float = 1.0) -> "Mesh":
        """Return the mesh scaled, rotated by `heading` about the vertical axis, and translated to (x, y, z)."""
        cos = np.cos(heading)
        sin = np.sin(heading)
        return Mesh(scale * self.faces @ np.array([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]]) + (x, y, z), self.colors)

    def apply_lighting(self, sun_direction: FloatArray) -> "Mesh":
        """Return the mesh with ambient and two-sided diffuse shading. `sun_direction` is a unit vector."""
        normals = np.cross(self.faces[:, 2] - self.faces[:, 0], self.faces[:, 3] - self.faces[:, 1])
        incidence_cosines = np.abs(normals @ sun_direction) / np.maximum(np.linalg.norm(normals, axis=1), 1e-9)
        return Mesh(self.faces, self.colors * (0.62 + 0.42 * incidence_cosines)[:, None])


def build_ground_quad(left: float, right: float, near: float, far: float, color: ArrayLike) -> Mesh:
    return Mesh.from_faces([(left, 0, near), (right, 0, near), (right, 0, far), (left, 0, far)], color)


def build_cuboid(back: float, front: float, bottom: float, top: float, width: float, color: ArrayLike) -> Mesh:
    """Return the four walls and the roof of a cuboid that is centered on z = 0."""
    footprint = [(back, -width / 2), (front, -width / 2), (front, width / 2), (back, width / 2)]
    walls = [
        [(x0, bottom, z0), (x1, bottom, z1), (x1, top, z1), (x0, top, z0)]
        for (x0, z0), (x1, z1) in pairwise(footprint + footprint[:1])
    ]
    return Mesh.from_faces([*walls, [(x, top, z) for x, z in footprint]], color)


def build_tube(sections: Sequence[tuple[float, float, float]], color: ArrayLike) -> Mesh:
    """Return a hexagonal tube along x through `sections` of (x, center height, radius)."""
    angles = np.linspace(0, 2 * np.pi, 7)
    rings = [
        np.column_stack((np.full(7, x), y + radius * np.sin(angles), radius * np.cos(angles)))
        for x, y, radius in sections
    ]
    faces = [
        [back[side], back[side + 1], front[side + 1], front[side]]
        for back, front in pairwise(rings)
        for side in range(6)
    ]
    return Mesh.from_faces(faces, color)


def build_vehicle(rng: np.random.Generator) -> Mesh:
    half_length = rng.uniform(3.2, 5.5)
    height = rng.uniform(3.0, 4.0)
    cab_color, cargo_color = PALETTE[rng.integers(len(PALETTE), size=2)]
    cab_x = half_length - 2.1
    wheels = [build_cuboid(x - 0.6, x + 0.6, 0, 0.9, 2.8, DARK_COLOR) for x in (1.3 - half_length, half_length - 1.3)]
    body = build_cuboid(-half_length, cab_x - 0.2, 0.9, height, 2.8, cab_color if rng.random() < 0.6 else cargo_color)
    cab = build_cuboid(cab_x, half_length, 0.9, 2.0, 2.7, cab_color)
    windows = build_cuboid(cab_x, half_length - 0.2, 2.0, 2.9, 2.6, GLASS_COLOR)
    return Mesh.concatenate([*wheels, body, cab, windows])


def build_aircraft(rng: np.random.Generator) -> Mesh:
    livery_color = PALETTE[rng.integers(1, 5)]
    fuselage_sections = [(-15, 3.9, 0.3), (-8, 3.1, 1.6), (11, 3.1, 1.6), (13.5, 2.8, 1.1), (15, 2.5, 0.2)]
    fuselage = build_tube(fuselage_sections, FUSELAGE_COLOR)
    fin = Mesh.from_faces([(-9.5, 4.5, 0), (-13.5, 9.5, 0), (-15.5, 9.5, 0), (-14.2, 4.2, 0)], livery_color)
    nose_gear = build_cuboid(10.7, 11.3, 0, 1.6, 0.5, DARK_COLOR)
    engine = build_tube([(1, 1.4, 0.1), (1.6, 1.4, 0.8), (4.2, 1.4, 0.9), (4.2, 1.4, 0)], livery_color)
    main_gear = build_cuboid(-1.6, -0.6, 0, 1.8, 0.8, DARK_COLOR)
    parts = [fuselage, fin, nose_gear]
    for side in (-1, 1):
        wing = [(3.5, 2.2, 1.4 * side), (-3.5, 3.4, 13.5 * side), (-5, 3.2, 13.5 * side), (-2.5, 1.8, 1.4 * side)]
        stabilizer = [(-11.5, 4, 0), (-14.5, 4.5, 5.5 * side), (-15.5, 4.3, 5.5 * side), (-14.5, 3.7, 0)]
        parts += [
            Mesh.from_faces([wing, stabilizer], WING_COLOR),
            engine.transform(0, 4.8 * side),
            main_gear.transform(0, 2.6 * side),
        ]
    return Mesh.concatenate(parts).transform(0, 0, scale=rng.uniform(0.55, 1.15))


def build_shelter(rng: np.random.Generator) -> Mesh:
    """Return an equipment hut or a container: a hard negative with a vehicle's size and colors."""
    half_length = rng.uniform(1.5, 5)
    height = rng.uniform(2.2, 3.8)
    wall_color = PALETTE[rng.integers(len(PALETTE))]
    base_height = rng.uniform(0, 0.6)
    door_color = GLASS_COLOR if rng.random() < 0.5 else wall_color * 0.8
    base = build_cuboid(-half_length, half_length, 0, base_height, 3, (70, 70, 68))
    walls = build_cuboid(-half_length, half_length, base_height, height, 3, wall_color)
    door = build_cuboid(half_length * 0.4, half_length * 0.75, base_height, height * 0.75, 3.3, door_color)
    return Mesh.concatenate([base, walls, door])


def build_hangar(rng: np.random.Generator) -> Mesh:
    half_length = rng.uniform(18, 40)
    height = rng.uniform(9, 16)
    grey_level = rng.uniform(130, 205)
    door_color = (grey_level * 0.5, grey_level * 0.53, grey_level * 0.58)
    walls = build_cuboid(-half_length, half_length, 0, height, 40, (grey_level, grey_level, grey_level + 6))
    door = build_cuboid(-half_length * 0.8, half_length * 0.8, 0, height * 0.7, 0.5, door_color).transform(0, -21)
    return Mesh.concatenate([walls, door])


def build_tree(rng: np.random.Generator) -> Mesh:
    radius = rng.uniform(3, 8)
    color = rng.uniform(0.8, 1.3) * np.array((52, 78, 48))
    profile = [(0.0, 0.7), (0.6, 1.0), (1.3, 0.8), (1.75, 0.25)]  # height and half width, in units of the radius
    faces = [[(-x0, y0, 0), (x0, y0, 0), (x1, y1, 0), (-x1, y1, 0)] for (y0, x0), (y1, x1) in pairwise(profile)]
    return Mesh.from_faces(radius * np.array(faces), color)
