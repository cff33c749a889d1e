"""The runway study. One run of `sysuq demo` is shared by the tests."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image
from support.browser import inspect_page
from support.scenes import read_results

from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.simulation.landings import FRAME_RATE_HZ

SAMPLE_BAG_DIRECTORY = Path(__file__).parents[2] / "bags"
MAIN_WITHOUT_TORCH = """
import sys
from sysuq_ros.cli.main import main
try:
    main()
finally:
    assert "torch" not in sys.modules
"""


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("demo")
    process = subprocess.run(
        [sys.executable, "-c", MAIN_WITHOUT_TORCH, "demo"],
        cwd=working_directory,
        env=os.environ | {"SYSUQ_CACHE": str(working_directory / "cache")},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return SimpleNamespace(stdout=process.stdout, stderr=process.stderr, directory=working_directory / "sysuq-demo")


@pytest.fixture(scope="module")
def results(demo):
    return read_results(demo.directory)


@pytest.fixture(scope="module")
def set_sizes(results):
    return {cost["size"] for costs in results["robustness"].values() for cost in costs.values()}


def test_demo_prints_no_warning_except_compilation_notice(demo):
    assert [line for line in demo.stderr.splitlines() if not re.match("note: .*compil", line)] == []


def test_demo_reads_all_landings_without_warnings(results):
    assert [recording["notes"] for recording in results["recordings"]] == [[]] * 32


def test_demo_detector_is_imperfect(results):
    assert 0.4 < results["detector"]["recall"] < 0.99
    assert 0.1 < results["detector"]["precision"] < 0.95


def test_demo_specifications_populate_several_bins(results):
    for specification in results["specification"].values():
        assert sum(cell["count"] > 0 for cell in specification["by_track"]["bins"]) >= 4


def test_demo_set_sizes_distinguish_trackers(set_sizes):
    assert len(set_sizes - {0, 1}) >= 4


def test_demo_prints_set_sizes(demo, set_sizes):
    assert all(f"{size:.3f}" in demo.stdout for size in set_sizes)


def test_demo_counts_one_incursion_for_each_intruder(results):
    assert [result["incursions"] for result in results["incursions"].values()] == [24] * 5


def test_demo_decides_every_requirement(results):
    assert len(results["groups"]) == 32
    assert [result["verdict"] == "undecided" for result in results["requirements"]] == [False] * 3


def test_demo_tuned_tracker_meets_requirements(results):
    assert {(result["tracker"], result["met"]) for result in results["requirements"]} == {("tuned", True)}


def test_demo_tuned_tracker_tolerates_brightness_shifts(results):
    min_shift, max_shift = results["trackers"]["tuned"]["measured_range"]
    assert min_shift < 0 < max_shift
    assert results["trackers"]["tuned"]["joint_size"] > 0


def test_demo_recalibration_halves_false_positive_rate(results):
    raw_rate = results["trackers"]["naive"]["false_positive_rate"]
    assert results["recalibration"]["naive"]["false_positive_rate"] < raw_rate / 2


def test_demo_weakest_slice_is_smallest_objects(results):
    assert results["slices"]["weakest"][0]["name"] == "under 5 px"


def test_advisory_is_accurate_on_named_landings(sysuq):
    """A regression test on fixed input. docs/validation.md has the lower accuracy on the demo's landings."""
    sysuq("simulate", "landings")
    options = ("--model", RUNWAY_MODEL, "--calibration", RUNWAY_CALIBRATION, "--no-sweep")
    sysuq("evaluate", *sorted(Path("landings").glob("*/")), *options, "--out", "out")
    advisory = read_results("out")["incursions"]["naive"]
    assert advisory["alerted_share"] >= 0.95
    assert advisory["false_alert_share"] <= 0.05


def test_demo_advisory_is_rarely_unknown_after_monitor_warm_up(results):
    recordings = results["incursions"]["naive"]["by_recording"].values()
    warm_ups = [recording["states"][0] for recording in recordings]
    assert {warm_up["cause"] for warm_up in warm_ups} == {"the monitor's flag is true: warming up"}
    assert max(warm_up["frames"] for warm_up in warm_ups) < 2 * FRAME_RATE_HZ
    warm_up_s = sum(warm_up["frames"] for warm_up in warm_ups) / FRAME_RATE_HZ
    unknown_s = sum(recording["unknown_seconds"] for recording in recordings) - warm_up_s
    assert unknown_s <= 0.05 * (sum(recording["seconds"] for recording in recordings) - warm_up_s)


def test_demo_monitor_reduces_hazard(results):
    benefit = results["monitor"]["advisory"]["naive"]
    assert max(benefit["hazard_share"]) < max(benefit["hazard_share_without"])


def test_demo_monitor_detects_each_fault_within_one_second(demo):
    pattern = r"with (\w+)=.* from frame (\d+):\nAlarm from frame (\d+) .*: low health"
    alarms = re.findall(pattern, demo.stdout)
    assert [fault for fault, _, _ in alarms] == ["gaussian_noise", "fog", "defocus"]
    assert all(0 <= int(alarm_frame) - int(onset_frame) < FRAME_RATE_HZ for _, onset_frame, alarm_frame in alarms)


def test_demo_monitor_page_renders_in_browser(demo, tmp_path):
    page = inspect_page(demo.directory / "monitor.html", tmp_path / "browser")
    assert len(page["images"]) == 4  # the timeline, the health map, and the frames before and during the alarm
    assert re.search(r"Before: frame \d+, health (0\.9|1\.0)", page["text"])


def test_demo_report_page_renders_in_browser(demo, tmp_path):
    page = inspect_page(demo.directory / "report.html", tmp_path / "browser")
    assert "simulated" in page["text"].splitlines()[0]
    assert len(page["images"]) == 9 + 2 * 12  # figures, and thumbnails of false negatives and false positives
    assert all(page["images"])


def test_demo_writes_animated_clip(demo):
    assert Image.open(demo.directory / "clip.webp").n_frames > 100


def test_bundled_assets_stay_within_size_limits():
    assert RUNWAY_MODEL.stat().st_size <= 3e6
    assert sum(path.stat().st_size for path in SAMPLE_BAG_DIRECTORY.rglob("*") if path.is_file()) < 5e6
