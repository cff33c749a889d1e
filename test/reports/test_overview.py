"""The top of a report: the verdict, the findings and the suggested commands."""

import glob
import shlex
from pathlib import Path

import numpy as np
import pytest
from support import models
from support.browser import inspect_page
from support.degradation import drop_all, drop_boxes, drop_class, generate_traffic, write_topics
from support.scenes import read_results, write_squares_scene

from sysuq_ros import evaluate
from sysuq_ros.evaluation.slices import Slices, WeakSlice
from sysuq_ros.reports.overview import iter_recall_findings

BAGS = sorted(path for path in (Path(__file__).parents[2] / "bags").iterdir() if path.is_dir())


@pytest.fixture(scope="module")
def failing_report():
    return evaluate(BAGS, require=["naive.miss_rate<0.01"])


@pytest.fixture(scope="module")
def output_directory(failing_report, tmp_path_factory):
    directory = tmp_path_factory.mktemp("overview") / "out"
    failing_report.save(directory)
    return directory


@pytest.fixture(scope="module")
def desktop_page(output_directory):
    return inspect_page(output_directory / "report.html", output_directory.parent / "desktop", width=1280)


def test_failed_requirement_sets_exit_verdict(failing_report):
    assert failing_report.get_exit_verdict() == "fails"


def test_overview_fits_first_screen(desktop_page):
    assert desktop_page["overview_bottom_px"] < 720


def test_overview_has_three_items_in_each_list(output_directory):
    overview = read_results(output_directory)["overview"]
    assert len(overview["findings"]) == len(overview["next_steps"]) == 3


def test_page_starts_with_overview(desktop_page, output_directory):
    overview = read_results(output_directory)["overview"]
    commands = [step["command"] for step in overview["next_steps"]]
    top_text, _ = desktop_page["text"].split("The weakest recordings")
    for expected in (
        "Fail.",
        "These limits are yours",
        overview["provenance"]["date"],
        *overview["findings"],
        *commands,
    ):
        assert expected in top_text


def test_page_omits_set_sizes_without_sweep(desktop_page):
    assert "set size" not in desktop_page["text"].lower()


def test_page_fits_phone_width(output_directory, tmp_path):
    assert not inspect_page(output_directory / "report.html", tmp_path / "phone", width=400)["overflow"]


def test_suggested_commands_run_verbatim(sysuq):
    scenes = [write_squares_scene(f"my scenes/-{seed}", seed, frames=8) for seed in range(4)]
    options = {"model": models.save_bright_cell_detector("cells.onnx", "walker"), "class_map": {"walker": "pedestrian"}}
    steps = [
        *evaluate(scenes, **options, sweep=False, require=["miss_rate<0.01"]).overview.next_steps[::2],
        *evaluate(scenes, **options, perturbation="fog,jpeg", require=["recall>0.1"]).overview.next_steps[-2:],
    ]
    commands = [shlex.split(step.command)[1:] for step in steps]
    assert [words[0] for words in commands] == ["tune", "evaluate", "track", "compare"]
    Path("NEW.onnx").symlink_to("cells.onnx")
    for words, extra_arguments, status in zip(commands, (["--trials", 40], [], [], []), (3, 3, 0, 0), strict=True):
        arguments = [argument for word in words for argument in sorted(glob.glob(word)) or [word]]
        sysuq(*arguments, *extra_arguments, status=status)


@pytest.fixture(scope="module", params=[drop_class, drop_boxes, drop_all])
def low_recall_report(request, tmp_path_factory):
    rng = np.random.default_rng(0)
    truth, detections = generate_traffic(rng)
    topics = {"ground_truth": truth, "detections": request.param(detections, 200, 1.0, rng)}
    bag = write_topics(tmp_path_factory.mktemp("low_recall") / "bag", 10**8 * np.arange(1, 201), topics)
    return evaluate(bag, designs=["naive"])


def test_findings_start_with_low_recall(low_recall_report):
    assert low_recall_report.overview.findings[0].startswith(("The detector's recall is only", "Recall is 0%"))


def test_low_recall_report_has_twelve_false_negatives(low_recall_report):
    assert len(low_recall_report.details.false_negatives) == 12


@pytest.mark.parametrize(
    ("slice_recall", "expected"), [(0.94, "no slice stands out"), (0.8, "not statistically significant")]
)
def test_insignificant_slice_is_finding_only_with_large_gap(slice_recall, expected):
    weak_slice = WeakSlice(
        "class", "car", "recall", slice_recall, overall=0.95, bound=0.99, boxes=100, beyond_chance=False
    )
    (finding,) = iter_recall_findings(0.95, Slices([], [weak_slice]))
    assert expected in finding
