"""Measure the monitor's coverage, detection delay and false alarms on stored EuroSAT logits, against two baselines.

Usage: python benchmarks/monitor_classifiers.py LOGITS_DIRECTORY EUROSAT_DIRECTORY
"""

import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numba
import numpy as np
from scipy.stats import betabinom

from sysuq_ros import Monitor, PredictionSets, perturbation, softmax
from sysuq_ros.recordings.image_directory import ClassificationDataset, read_classification_dataset

FRAMES_PER_FALSE_ALARM = 100_000  # the budget
FRAME_COUNT = 2_000_000  # of a false-alarm run
LEAD_IN_FRAME_COUNT = 100  # clean frames before a shift
MAX_DELAY = 500  # frames
TRIAL_COUNT = 15
CALIBRATION_COUNT = 3120
VALIDATION_COUNT = 3000
CLASS_COUNT = 10
PAN_FRAME_COUNT = 20  # stored frames per tile
SCENE_LENGTHS = (20, 300, 1800)  # frames
rng = np.random.default_rng(0)


def count_false_alarms(monitor: Monitor, probabilities, indices, is_video=False, get_image=None):
    """Pass the rows of `probabilities` at `indices` to `monitor`, and count the rising edges of its alarm."""
    monitor.reset()
    alarm_count = 0
    was_active = False
    for frame_index, index in enumerate(indices.tolist()):
        time_s = frame_index / 30 if is_video else None
        is_active = monitor.update(probabilities[index], get_image and get_image(index), time_s).is_alarm
        alarm_count += is_active and not was_active
        was_active = is_active
    return alarm_count


def sample_video_indices(tile_count, scene_length, frame_count, is_slow=False):
    """Return row indices for a video whose scenes each show one random tile. The first scene is truncated.

    A scene pans back and forth over the tile's frames or, if `is_slow`, across them once.
    """
    steps = np.arange(scene_length)
    last_offset = PAN_FRAME_COUNT - 1
    offsets = last_offset - np.abs(last_offset - steps % (2 * last_offset))
    if is_slow:
        offsets = steps * PAN_FRAME_COUNT // scene_length
    tiles = rng.integers(tile_count, size=frame_count // scene_length + 2)
    indices = (tiles[:, None] * PAN_FRAME_COUNT + offsets).ravel()
    return indices[rng.integers(scene_length) :][:frame_count]


def measure_delay(monitor: Monitor, clean_frames, shifted_frames, stamp=None):
    """Return the number of shifted frames until the alarm. Each frame is a tuple of arguments of `Monitor.update`."""
    monitor.reset()
    for frame in clean_frames:
        monitor.update(*frame, stamp=stamp)
    for delay, frame in enumerate(shifted_frames, 1):
        if monitor.update(*frame, stamp=stamp).is_alarm:
            return delay
    return np.inf


def measure_shift_delays(monitor, clean, shifts):
    """Return TRIAL_COUNT delays for each of `shifts`, with independent frames."""
    return {
        name: [
            measure_delay(monitor, zip(rng.choice(clean, LEAD_IN_FRAME_COUNT)), zip(rng.choice(shifted, MAX_DELAY)))
            for _ in range(TRIAL_COUNT)
        ]
        for name, shifted in shifts.items()
    }


def report_coverage(logits, seed_count=20):
    probabilities = softmax(np.vstack((logits["calib"], logits["clean"])))
    labels = np.append(logits["calib_y"], logits["y"])
    violation_count = 0
    for seed in range(seed_count):
        permutation = np.random.default_rng(seed).permutation(len(probabilities))
        calibration, test = np.split(permutation, [CALIBRATION_COUNT])
        for error_rate in (0.1, 0.5):
            monitor = Monitor.calibrate(probabilities[calibration], labels[calibration], error_rate, seed=seed)
            rank = np.ceil((CALIBRATION_COUNT + 1) * (1 - error_rate))
            low, high = betabinom.interval(1 - 0.01 / (2 * seed_count), len(test), rank, CALIBRATION_COUNT + 1 - rank)
            covered_count = sum(labels[index] in monitor.update(probabilities[index]).labels for index in test)
            violation_count += not low <= covered_count <= high
    print(f"  coverage outside its interval: {violation_count} of {2 * seed_count}")


@numba.njit
def run_baseline_rule(values, window, limit, returns_delay):
    """Threshold a moving sum of `values`, or their CUSUM if `window` is 0. The statistic restarts after each alarm.

    Return the alarm count or, if `returns_delay`, the delay of the first alarm after the lead-in.
    """
    statistic = 0.0
    sample_count = 0
    alarm_count = 0
    for index in range(len(values)):
        sample_count += 1
        if window:
            statistic = statistic + values[index] - (values[index - window] if sample_count > window else 0)
        else:
            statistic = max(statistic + values[index], 0)
        if statistic > limit and sample_count >= window:
            if returns_delay and index >= LEAD_IN_FRAME_COUNT:
                return index - LEAD_IN_FRAME_COUNT + 1
            statistic = 0.0
            sample_count = 0
            alarm_count += 1
    return MAX_DELAY if returns_delay else alarm_count


def measure_baseline_delays(logits, shifts, max_false_alarm_count):
    """Return each baseline's lowest mean delay over its settings, within `max_false_alarm_count` in FRAME_COUNT."""
    calibration = softmax(logits["calib"])
    predict_sets = PredictionSets.calibrate(calibration, logits["calib_y"])
    sorted_top_scores = np.sort(calibration.max(1))

    def compute_set_sizes(rows):
        return predict_sets(rows, rng.random(len(rows))).sum(1).astype(float)

    def compute_log_bets(kappa, side_count, rows):
        """Return the log increments of a power martingale on the conformal p-values of the top scores."""
        ranks = np.searchsorted(sorted_top_scores, rows.max(1))
        p_values = (ranks + rng.random(len(rows))) / (len(sorted_top_scores) + 1)
        p_values = p_values if side_count == 1 else 2 * np.minimum(p_values, 1 - p_values)
        return np.log(kappa * p_values ** (kappa - 1))

    clean = softmax(logits["clean"])
    baselines = [("set size", compute_set_sizes, window) for window in (25, 50, 100)]
    baselines += [
        (f"{side_count}-sided martingale", partial(compute_log_bets, kappa, side_count), 0)
        for side_count in (1, 2)
        for kappa in (0.2, 0.5, 0.8)
    ]
    best_delays = {}
    for name, compute_values, window in baselines:
        clean_values = compute_values(clean[rng.integers(len(clean), size=FRAME_COUNT)])
        low, high = 0, 500
        for _ in range(16):  # bisect for the lowest limit within the budget
            middle = (low + high) / 2
            exceeds_budget = run_baseline_rule(clean_values, window, middle, False) > max_false_alarm_count
            low, high = (middle, high) if exceeds_budget else (low, middle)
        streams = (
            np.vstack((rng.choice(clean, LEAD_IN_FRAME_COUNT), rng.choice(shifted, MAX_DELAY)))
            for shifted in shifts
            for _ in range(TRIAL_COUNT)
        )
        mean_delay = np.mean([run_baseline_rule(compute_values(stream), window, high, True) for stream in streams])
        best_delays[name] = min(best_delays.get(name, np.inf), round(mean_delay))
    return best_delays


def report_independent_frames(monitor: Monitor, logits):
    clean = softmax(logits["clean"])
    shifts = {key: softmax(logits[key]) for key in logits.files if logits[key].shape == clean.shape and key != "clean"}
    medians = {name: float(np.median(delays)) for name, delays in measure_shift_delays(monitor, clean, shifts).items()}
    noise_medians = [delay for name, delay in medians.items() if name.startswith(("gaussian", "shot", "impulse"))]
    print(
        f"  noise cases within 100 frames: {sum(delay <= 100 for delay in noise_medians)} of {len(noise_medians)}; "
        f"worst median {max(noise_medians)}"
    )
    print("  other shifts:", {name: delay for name, delay in medians.items() if name.startswith(("faint", "b"))})

    budget = FRAME_COUNT // FRAMES_PER_FALSE_ALARM
    alarm_count = count_false_alarms(monitor, clean, rng.integers(len(clean), size=FRAME_COUNT))
    print(f"  false alarms in {FRAME_COUNT:,} frames (budget {budget}): independent {alarm_count}")
    frames_per_class = FRAME_COUNT // CLASS_COUNT
    class_counts = [
        count_false_alarms(monitor, clean, rng.choice(np.flatnonzero(logits["y"] == label), frames_per_class))
        for label in range(CLASS_COUNT)
    ]
    print(f"    one class at a time {sum(class_counts)}, worst class {max(class_counts)} in {frames_per_class:,}")

    tuned_monitor = monitor
    for limit in (3000, 1500, 1000, 700, 500, 350):  # like the baselines, lower the limit as far as the budget allows
        candidate = Monitor(monitor.calibration.model_copy(update={"limit": limit}))
        candidate_count = count_false_alarms(candidate, clean, rng.integers(len(clean), size=FRAME_COUNT))
        if candidate_count > budget:
            break
        tuned_monitor, alarm_count = candidate, candidate_count
    mean_delay = np.minimum(list(measure_shift_delays(tuned_monitor, clean, shifts).values()), MAX_DELAY).mean()
    baseline_delays = measure_baseline_delays(logits, shifts.values(), alarm_count)
    print(f"  mean delay at {alarm_count} false alarms: monitor {mean_delay:.0f},", baseline_delays)


def load_video_probabilities(logits):
    """Return the clean and the noisy probabilities, with PAN_FRAME_COUNT consecutive rows per tile."""
    return (softmax(logits[key].reshape(-1, CLASS_COUNT)) for key in ("pan_clean", "pan_gaussian1"))


def report_video(monitor, logits):
    clean, noisy = load_video_probabilities(logits)
    for length in SCENE_LENGTHS:
        alarm_count = sum(
            count_false_alarms(monitor, clean, sample_video_indices(1500, length, FRAME_COUNT // 2, is_slow), True)
            for is_slow in (False, True)
        )
        delays = [
            measure_delay(
                monitor,
                zip(clean[sample_video_indices(1500, length, LEAD_IN_FRAME_COUNT)]),
                zip(noisy[sample_video_indices(500, length, 5000)]),
                0.0,
            )
            for _ in range(TRIAL_COUNT)
        ]
        print(f"  video, scenes of {length}: false alarms {alarm_count}, median delay from scores {np.median(delays)}")


def report_with_images(logits, dataset: ClassificationDataset):
    order = np.random.default_rng(0).permutation(len(dataset.files))
    tiles = [dataset.read_image(index) for index in order[CALIBRATION_COUNT : CALIBRATION_COUNT + VALIDATION_COUNT]]
    calibration_images = map(dataset.read_image, order[:CALIBRATION_COUNT])
    monitor = Monitor.calibrate(softmax(logits["calib"]), logits["calib_y"], images=calibration_images)
    clean = softmax(logits["clean"])
    clean_video, noisy_video = load_video_probabilities(logits)
    frame_count = FRAME_COUNT // 10
    add_noise = perturbation("gaussian_noise", severity=1)

    def get_video_image(index):
        return np.roll(tiles[index // PAN_FRAME_COUNT], index % PAN_FRAME_COUNT, axis=1)

    count_tile_alarms = partial(count_false_alarms, monitor, clean, get_image=tiles.__getitem__)
    class_counts = [
        count_tile_alarms(rng.choice(np.flatnonzero(logits["y"] == label), frame_count // CLASS_COUNT))
        for label in range(CLASS_COUNT)
    ]
    alarm_counts = {
        "independent": count_tile_alarms(rng.integers(VALIDATION_COUNT, size=frame_count)),
        "one class": sum(class_counts),
    }
    for length in SCENE_LENGTHS:
        indices = sample_video_indices(1500, length, frame_count)
        alarm_counts[f"scenes of {length}"] = count_false_alarms(monitor, clean_video, indices, True, get_video_image)
        delays = []
        for _ in range(TRIAL_COUNT):
            clean_indices = sample_video_indices(1500, length, LEAD_IN_FRAME_COUNT)
            noisy_indices = sample_video_indices(500, length, 2000)
            clean_frames = ((clean_video[index], get_video_image(index)) for index in clean_indices)
            noisy_frames = ((noisy_video[index], add_noise(get_video_image(index))) for index in noisy_indices)
            delays.append(measure_delay(monitor, clean_frames, noisy_frames, 0.0))
        print(f"  video with images, scenes of {length}: median delay {np.median(delays)}, longest {max(delays)}")
    budget = frame_count // FRAMES_PER_FALSE_ALARM
    print(f"  false alarms with images in {frame_count:,} frames (budget {budget}):", alarm_counts)


def report_long_run(logits):
    """Show that neither the time per update nor the memory grows."""
    monitor = Monitor.calibrate(softmax(logits["calib"]), logits["calib_y"])
    probabilities = softmax(logits["clean"])
    for segment in ("first", "next", "last"):
        indices = rng.integers(VALIDATION_COUNT, size=300_000)
        start = time.perf_counter()
        for index in indices:
            monitor.update(probabilities[index])
        print(f"  {segment} {len(indices):,} frames: {1e6 * (time.perf_counter() - start) / len(indices):.1f} us each")
    tracemalloc.start()
    count_false_alarms(monitor, probabilities, indices[:100_000])
    print(f"  bytes retained after 100,000 more: {tracemalloc.get_traced_memory()[0]}")
    tracemalloc.stop()


def main(logits_directory, eurosat_directory):
    dataset = read_classification_dataset(eurosat_directory)
    for path in sorted(logits_directory.glob("*.npz")):
        print(path.stem, flush=True)
        logits = np.load(path)
        report_coverage(logits)
        monitor = Monitor.calibrate(softmax(logits["calib"]), logits["calib_y"])
        report_independent_frames(monitor, logits)
        report_video(monitor, logits)
        report_with_images(logits, dataset)
    report_long_run(logits)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
