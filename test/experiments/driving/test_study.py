from pathlib import Path

import pytest
from support.browser import inspect_page
from support.scenes import read_results
from support.stored import find_missing_key_paths

from sysuq_ros import evaluate
from sysuq_ros.core.settings import read_yaml
from sysuq_ros.experiments.driving.settings import DrivingSettings

SMALL_STUDY = "system: driving\ngenerated: 6\nsearch: {evaluations: 8, initial: 6, grid: [50, 40]}\n"


@pytest.fixture(scope="module")
def study_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("driving") / "study.yaml"
    path.write_text(SMALL_STUDY)
    return path


@pytest.fixture(scope="module")
def report(study_path):
    return evaluate(study_path)


@pytest.fixture(scope="module")
def output_directory(report, study_path):
    report.save(study_path.parent / "out")
    return study_path.parent / "out"


def test_study_evaluates_every_variant_at_search_and_nominal_points(report):
    assert (len(report.robustness), len(report.points)) == (5, 8 + 1)


def test_study_scenes_are_disjoint_from_training_scenes(report):
    assert report.samples.trained_on == 0


def test_default_predictor_outperforms_constant_velocity(report):
    assert report.predictor.ade < 0.8 * report.predictor.constant_velocity.ade


def test_failure_table_counts_every_sample_at_every_sigma(report):
    assert sum(cell.count for cell in report.failure_tables["avoid"]["safety"]) == 11 * report.samples.count


def test_avoid_planner_is_safer_than_lane_planner(report):
    assert report.robustness["sigma_k, avoid"]["safety"].cost < report.robustness["sigma_k, lane"]["safety"].cost


def test_summary_lists_variants(report, capsys):
    report.print_summary()
    assert "sigma_k, lane" in capsys.readouterr().out


def test_results_json_keeps_released_keys(output_directory):
    assert not find_missing_key_paths("results-1-driving.json", read_results(output_directory))


def test_partial_search_settings_keep_driving_defaults(output_directory):
    search = read_results(output_directory)["settings"]["search"]
    assert (search["evaluations"], search["acquisition"], search["prior_mean"]) == (8, "mile", "zero")


def test_report_page_renders_in_browser(output_directory, tmp_path):
    page = inspect_page(output_directory / "report.html", tmp_path / "browser")
    assert "simulated traffic" in page["text"]
    assert len(page["images"]) == 6
    assert all(page["images"])


def test_study_runs_on_argoverse(study_path, data_directory):
    samples = evaluate([study_path, data_directory / "driving/argoverse2"]).samples
    assert samples.scenes_used == 5
    assert samples.no_candidate < samples.count / 2


def test_example_study_file_matches_defaults():
    example = DrivingSettings(**read_yaml(Path(__file__).parents[3] / "config/driving.yaml"))
    assert example.model_dump() == DrivingSettings(system="driving").model_dump()
