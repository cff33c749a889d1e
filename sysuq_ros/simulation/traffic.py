"""The actors of a landing: vehicles and aircraft that cross, hold short, taxi or park, and birds."""

from dataclasses import dataclass

import numpy as np

from sysuq_ros.simulation.airfield import APRON_X_M, HOLD_LINE_X_M, RUNWAY_HALF_WIDTH_M, TAXIWAY_X_M, Airfield
from sysuq_ros.simulation.landings import FRAME_COUNT, FRAME_RATE_HZ, Landing
from sysuq_ros.simulation.meshes import DARK_COLOR, Mesh, build_aircraft, build_vehicle

ACTOR_CLASSES = ("vehicle", "aircraft")
LANDING_DURATION_S = FRAME_COUNT / FRAME_RATE_HZ


@dataclass(frozen=True)
class Actor:
    """An object that moves from (x, y, z) at constant velocity until `stop_time_s`."""

    class_name: str | None  # None for clutter, which has no label
    mesh: Mesh
    x: float
    z: float
    heading: float = 0.0
    speed: float = 0.0
    stop_time_s: float = np.inf
    y: float = 0.0

    def get_world_mesh(self, time_s: float) -> Mesh:
        distance = self.speed * min(time_s, self.stop_time_s)
        x = self.x + distance * np.cos(self.heading)
        z = self.z + distance * np.sin(self.heading)
        return self.mesh.transform(x, z, self.heading, self.y)


def build_actors(rng: np.random.Generator, landing: Landing, airfield: Airfield) -> list[Actor]:
    def sample_class() -> str:
        return "vehicle" if rng.random() < 0.6 else "aircraft"

    crossing_z_m = rng.permutation(airfield.crossing_z_m[:3]).tolist()
    actors = [_build_holding_actor(rng, sample_class(), z) for z in crossing_z_m[: rng.integers(1, 3)]]
    if landing.intruder_class:
        actors.append(_build_intruder(rng, landing.intruder_class, crossing_z_m[2], landing.intruder_stops))

    class_name = sample_class()  # taxiing parallel to the runway
    mesh = _build_mesh(rng, class_name)
    taxiway_x = -airfield.apron_side * TAXIWAY_X_M
    actors.append(Actor(class_name, mesh, taxiway_x, rng.uniform(400, 1100), rng.choice((-1, 1)) * np.pi / 2, speed=9))

    for z in rng.permutation([600, 900, 1250])[: rng.integers(1, 3)]:  # parked on the apron
        class_name = sample_class()
        x = airfield.apron_side * (APRON_X_M + rng.uniform(-10, 50))
        actors.append(Actor(class_name, _build_mesh(rng, class_name), x, z, rng.uniform(0, 2 * np.pi)))

    bird = Mesh.from_faces([(-0.6, 0.25, 0), (0, 0.1, 0), (0.6, 0.25, 0), (0, -0.1, 0)], DARK_COLOR)
    for x, z, y, speed in rng.uniform((-120, -700, 8, -9), (120, -100, 40, 9), (5, 4)):
        actors.append(Actor(None, bird, x, z, speed=speed, y=y))
    return actors


def _build_mesh(rng: np.random.Generator, class_name: str) -> Mesh:
    return build_vehicle(rng) if class_name == "vehicle" else build_aircraft(rng)


def _build_approaching_actor(
    rng: np.random.Generator, class_name: str, z: float, arrival_time_s: float, offset_m: float, overrun_m: float
) -> Actor:
    """Return an actor whose nose is `offset_m` from the centerline at `arrival_time_s`, and stops `overrun_m` later."""
    mesh = _build_mesh(rng, class_name)
    side = rng.choice((-1, 1))
    speed = rng.uniform(4, 8)
    start_distance_m = offset_m + mesh.faces[..., 0].max() + speed * arrival_time_s
    stop_time_s = arrival_time_s + overrun_m / speed
    return Actor(class_name, mesh, side * start_distance_m, z, np.pi * (side > 0), speed, stop_time_s)


def _build_holding_actor(rng: np.random.Generator, class_name: str, z: float) -> Actor:
    arrival_time_s = rng.uniform(0, 0.6) * LANDING_DURATION_S
    return _build_approaching_actor(rng, class_name, z, arrival_time_s, HOLD_LINE_X_M + 2, 0)


def _build_intruder(rng: np.random.Generator, class_name: str, z: float, stops_on_runway: bool) -> Actor:
    overrun_m = rng.uniform(18, 34) if stops_on_runway else np.inf
    arrival_time_s = rng.uniform(0.1, 0.6) * LANDING_DURATION_S
    return _build_approaching_actor(rng, class_name, z, arrival_time_s, RUNWAY_HALF_WIDTH_M, overrun_m)
