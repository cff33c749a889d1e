"""The conditions of the twelve named landings, of any number of training landings, and of the demo's."""

from dataclasses import dataclass, replace

import numpy as np

from sysuq_ros.core.errors import InputError, suggest_choice

FRAME_RATE_HZ = 6
FRAME_COUNT = 132
FIRST_TRAINING_SEED = 1000
# The report on the twelve named landings estimated that 32 would decide its requirements. The count and the seeds were
# fixed before the first run, and nothing is trained, tuned or calibrated on them: do not change them for a verdict.
DEMO_LANDING_INDICES = range(20_000, 20_032)


@dataclass(frozen=True)
class Landing:
    name: str
    seed: int
    visibility_m: float  # the distance at which contrast falls to 5%
    illumination: float  # 1 at noon
    warmth: float  # the color cast: 0 is neutral, and 1 a low sun
    shake_px: float
    noise_std: float  # in grey levels
    intruder_class: str | None  # vehicle or aircraft
    intruder_stops: bool = False  # whether it stops on the runway or crosses it


LANDINGS = {
    landing.name: landing
    for landing in (
        Landing("noon_clear", 1, 30_000, 1.0, 0.0, 0.4, 2.0, None),
        Landing("noon_truck_crossing", 2, 25_000, 1.0, 0.1, 0.5, 2.0, "vehicle"),
        Landing("morning_jet_crossing", 3, 18_000, 0.9, 0.5, 0.5, 2.5, "aircraft"),
        Landing("morning_clear", 4, 14_000, 0.85, 0.4, 0.6, 3.0, None),
        Landing("overcast_truck_stopped", 5, 12_000, 0.7, 0.0, 0.6, 3.5, "vehicle", intruder_stops=True),
        Landing("overcast_clear", 6, 10_000, 0.65, 0.0, 0.7, 3.5, None),
        Landing("haze_truck_crossing", 7, 5_500, 0.9, 0.2, 0.5, 3.0, "vehicle"),
        Landing("haze_jet_stopped", 8, 4_500, 0.85, 0.1, 0.5, 3.0, "aircraft", intruder_stops=True),
        Landing("gusts_truck_crossing", 9, 16_000, 0.8, 0.0, 1.4, 3.0, "vehicle"),
        Landing("gusts_clear", 10, 9_000, 0.9, 0.2, 1.3, 2.5, None),
        Landing("dusk_truck_stopped", 11, 15_000, 0.5, 0.9, 0.6, 5.0, "vehicle", intruder_stops=True),
        Landing("dusk_clear", 12, 8_000, 0.45, 1.0, 0.6, 5.0, None),
    )
}
DEFAULT_LIVE_LANDINGS = ("noon_truck_crossing", "morning_jet_crossing", "overcast_truck_stopped")


def get_landing(name: str) -> Landing:
    if name not in LANDINGS:
        raise InputError(f"unknown landing '{name}': {suggest_choice(name, LANDINGS)}")
    return LANDINGS[name]


def generate_training_landing(index: int) -> Landing:
    """Return a landing with random conditions, whose seed differs from those of LANDINGS."""
    seed = FIRST_TRAINING_SEED + index
    rng = np.random.default_rng(seed)
    visibility_m = float(np.exp(rng.uniform(np.log(4_000), np.log(30_000))))
    illumination, warmth, shake_px, noise_std = rng.uniform((0.45, 0, 0.3, 2), (1.05, 1, 1.4, 5)).tolist()
    return Landing(
        name=f"training_{index:03d}",
        seed=seed,
        visibility_m=visibility_m,
        illumination=illumination,
        warmth=warmth,
        shake_px=shake_px,
        noise_std=noise_std,
        intruder_class=(None, "vehicle", "vehicle", "aircraft")[index % 4],
        intruder_stops=index % 3 == 0,
    )


def generate_demo_landings() -> list[Landing]:
    """Return the demo's test set, drawn from the same conditions as the training landings."""
    landings = map(generate_training_landing, DEMO_LANDING_INDICES)
    return [
        replace(landing, name=f"{number:02d}_{_describe_traffic(landing)}")
        for number, landing in enumerate(landings, 1)
    ]


def _describe_traffic(landing: Landing) -> str:
    if landing.intruder_class is None:
        return "clear"
    return f"{landing.intruder_class}_{'stopped' if landing.intruder_stops else 'crossing'}"
