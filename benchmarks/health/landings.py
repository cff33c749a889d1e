"""Count false alarms of the shipped calibration, on simulated landings that are held out from it and the detector.

Usage: python -m benchmarks.health.landings [LANDING_COUNT]
"""

import sys
from collections import Counter

from sysuq_ros import Detector, Monitor
from sysuq_ros.inference.parallel import map_in_parallel
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.simulation.landings import FRAME_COUNT, FRAME_RATE_HZ, generate_training_landing
from sysuq_ros.simulation.world import World, render_jpeg

FIRST_LANDING_INDEX = 1000  # the detector was trained on the first 240, and the monitor calibrated on 400 to 423


def main(landing_count=760):
    detector = Detector(RUNWAY_MODEL, threads=1)
    resetting_monitor = Monitor.load(RUNWAY_CALIBRATION)
    monitors = {"reset for each landing": resetting_monitor, "never reset": Monitor.load(RUNWAY_CALIBRATION)}
    alarm_counts = Counter()
    min_health = dict.fromkeys(monitors, 1.0)
    was_active = dict.fromkeys(monitors, False)

    def process_landing(landing_index):
        world = World(generate_training_landing(landing_index))
        images = (render_jpeg(world, frame_index).decode() for frame_index in range(FRAME_COUNT))
        return [(detector(image), resetting_monitor.summarise(image)) for image in images]

    landing_indices = range(FIRST_LANDING_INDEX, FIRST_LANDING_INDEX + landing_count)
    for offset, frames in enumerate(map_in_parallel(process_landing, landing_indices)):
        resetting_monitor.reset()
        for frame_index, (detections, summary) in enumerate(frames):
            time_s = (offset * FRAME_COUNT + frame_index) / FRAME_RATE_HZ
            for name, monitor in monitors.items():
                reading = monitor.update(detections, summary, time_s)
                if not reading.warming_up:
                    min_health[name] = min(min_health[name], reading.health)
                if reading.is_alarm and not was_active[name]:
                    alarm_counts[name] += 1
                    location = f"landing {landing_indices[offset]}, frame {frame_index}"
                    print(f"{name}: {location}: {reading.cause}", flush=True)
                was_active[name] = reading.is_alarm
    frame_count = landing_count * FRAME_COUNT
    for name in monitors:
        print(f"{name}: {alarm_counts[name]} alarms in {frame_count:,} frames; lowest health {min_health[name]:.2f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
