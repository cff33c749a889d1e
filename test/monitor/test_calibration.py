import json

import numpy as np
import pytest
from support.classifiers import generate_images, simulate_classifier_outputs
from support.stored import STORED_DIRECTORY

from sysuq_ros import InputError, Monitor, perturbation
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION

SHIFTED_ROWS = simulate_classifier_outputs(300, seed=2, sharpness=0.5)[0]


def write_edited_copy(path, edit, source=RUNWAY_CALIBRATION):
    content = json.loads(source.read_text())
    edit(content)
    path.write_text(json.dumps(content))
    return path


def test_saved_calibration_ignores_statistic_order(tmp_path):
    monitor = Monitor.calibrate(*simulate_classifier_outputs(3000), images=generate_images(3000), method="raps")
    monitor.save(tmp_path / "a.json")

    def reverse_statistics(content):
        content["statistics"] = dict(reversed(content["statistics"].items()))

    loaded = Monitor.load(write_edited_copy(tmp_path / "b.json", reverse_statistics, tmp_path / "a.json"))
    assert all(
        monitor.update(*frame) == loaded.update(*frame)
        for frame in zip(SHIFTED_ROWS, generate_images(300, 1), strict=True)
    )


def test_classifier_format_1_loads():
    monitor = Monitor.load(STORED_DIRECTORY / "calibration-1.json")
    assert [monitor.update(row) for row in SHIFTED_ROWS][-1].out_of_calibration


def test_detector_format_1_keeps_samples():
    path = STORED_DIRECTORY / "calibration-1-detector.json"
    monitor, stored = Monitor.load(path), json.loads(path.read_text())
    names = (
        "detection count",
        "detection confidence",
        "mean set size",
        "colour noise",
        "fine detail",
        "brightness",
        "contrast",
    )
    columns = [monitor.calibration.statistics[name] for name in names]
    assert [list(row) for row in zip(*(column.samples for column in columns), strict=True)] == stored["samples"]
    assert [column.spacing for column in columns] == stored["spacing"]


def test_detector_format_1_alarms_without_health():
    monitor = Monitor.load(STORED_DIRECTORY / "calibration-1-detector.json")
    rng, noise = np.random.default_rng(1), perturbation("gaussian_noise", 0.1)
    readings = [monitor.update(rng.uniform(0.3, 1, 3), noise(image)) for image in generate_images(60, 1)]
    assert (readings[-1].cause, readings[-1].health) == ("colour noise rose", None)
    monitor.reset()
    assert [monitor.update([]) for _ in range(40)][-1].cause == "no detections"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content.update(format=4), "upgrade sysuq_ros"),
        (lambda content: content.update(format=1), "damaged"),
        (lambda content: content["statistics"].pop("contrast"), "differ in the statistic 'contrast'"),
        (lambda content: content["health"]["change"]["right"].__setitem__(0, 10**6), "trees are damaged"),
        (lambda content: content["health"]["change"]["feature"].__setitem__(0, 999), "trees are damaged"),
        (lambda content: content["health"]["lasting"]["features"].__setitem__(0, "aura"), "uses 'aura'"),
    ],
)
def test_load_rejects_damaged_or_newer_file(tmp_path, edit, message):
    with pytest.raises(InputError, match=message):
        Monitor.load(write_edited_copy(tmp_path / "a.json", edit))
