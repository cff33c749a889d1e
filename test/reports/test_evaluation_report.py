"""The saved files and the terminal output of an evaluation."""

import csv
import shutil

import pytest
from support import models
from support.browser import inspect_page
from support.scenes import read_results, write_squares_scene, write_street_scene

from sysuq_ros import evaluate

# An injection attempt for each output: a spreadsheet formula, HTML, mathtext and Rich markup.
MARKUP_NAME = "=<img src=x onerror=alert(1)>$x^$[red]"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A report with a sweep. Its inputs are deleted, so every test also shows that a report reads none of them."""
    input_directory = tmp_path_factory.mktemp("inputs")
    scenes = [write_squares_scene(input_directory / MARKUP_NAME), write_squares_scene(input_directory / "plain", 1)]
    model = models.save_bright_cell_detector(input_directory / "cells.onnx")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SYSUQ_CACHE", str(input_directory / "cache"))
        report = evaluate(scenes, model=model)
    shutil.rmtree(input_directory)
    return report


@pytest.fixture(scope="module")
def output_directory(report, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report") / "out"
    report.save(directory)
    return directory


@pytest.fixture(scope="module")
def page(output_directory):
    return inspect_page(output_directory / "report.html", output_directory.parent / "browser")


@pytest.fixture(scope="module")
def formatted_set_size(output_directory):
    return f"{read_results(output_directory)['robustness']['naive']['miss_rate']['size']:.3f}"


@pytest.fixture(scope="module")
def first_recording_row(output_directory):
    return next(csv.DictReader((output_directory / "recordings.csv").read_text().splitlines()))


def test_page_shows_all_images_at_full_width(page):
    assert len(page["images"]) == 7
    assert all(width > 900 for width in page["images"])


def test_page_embeds_all_resources(page):
    assert set(page["links"]) == {"data:"}


def test_page_has_no_horizontal_overflow(page):
    assert not page["overflow"]


def test_page_escapes_recording_names(page):
    assert MARKUP_NAME in page["text"]


def test_page_puts_recommendation_before_analyses(page):
    assert page["text"].index("Which tracker should you use?") < page["text"].index("Sub-level sets")


def test_page_shows_set_size(page, formatted_set_size):
    assert formatted_set_size in page["text"]


def test_summary_prints_set_size(report, formatted_set_size, capsys):
    report.print_summary()
    assert formatted_set_size in capsys.readouterr().out


def test_csv_escapes_formula_in_recording_name(first_recording_row):
    assert first_recording_row["recording"] == f"'{MARKUP_NAME}"


def test_csv_metric_equals_json_value(first_recording_row, output_directory):
    expected = read_results(output_directory)["trackers"]["baseline"]["by_recording"][MARKUP_NAME]["hota"]
    assert float(first_recording_row["hota"]) == expected


def test_page_stays_small_for_hundred_recordings(tmp_path):
    paths = [write_street_scene(tmp_path / f"street{seed}", seed, frames=120) for seed in range(100)]
    assert len(evaluate(paths).render_html()) < 2e6
