"""A report has one verdict, each metric has one value, and the saved files are fit to share."""

import re

import pytest
from support.scenes import read_results, write_street_scene

from sysuq_ros import compare, evaluate, load_results
from sysuq_ros.reports.report import Report

REQUIREMENTS = ["baseline.miss_rate<0.6", "recall>0.3"]
WEAK_SCENE_NAME = "street2"


@pytest.fixture(scope="module", autouse=True)
def skip_figures():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Report, "render_figure_urls", lambda self: dict.fromkeys(self.get_figure_builders(), ""))
        yield


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Twelve scenes. One is short and has few detections, so the mean over recordings is far from the pooled value."""
    directory = tmp_path_factory.mktemp("private") / "scenes"
    scenes = [
        write_street_scene(directory / f"street{seed}", seed, frames=20 if seed == 2 else 60) for seed in range(12)
    ]
    detections_path = directory / WEAK_SCENE_NAME / "det/det.txt"
    detections_path.write_text("".join(detections_path.read_text().splitlines(keepends=True)[:10]))
    return scenes


@pytest.fixture(scope="module")
def report(scenes):
    return evaluate(scenes, require=REQUIREMENTS, designs=["baseline", "naive"], alpha=0.001)


@pytest.fixture(scope="module")
def output_directory(report, tmp_path_factory):
    directory = tmp_path_factory.mktemp("shared") / "out"
    report.save(directory)
    return directory


@pytest.fixture(scope="module")
def page_text(output_directory):
    body = (output_directory / "report.html").read_text().partition("<body>")[2]
    return " ".join(re.sub(r"<[^>]+>", " ", body).split())


def test_page_has_no_verdict_on_specification_that_was_not_required(report, page_text):
    assert report.verdict == "holds" != report.specification["naive"].verdict
    assert not re.search(r"\b(Fail|Not enough data|holds|undecided)\b|Verdict for|✗", page_text)
    assert re.findall(r"\bPass\b", page_text) == ["Pass"] * (1 + len(REQUIREMENTS))


def test_headline_names_required_tracker_in_every_output(report, output_directory, page_text, capsys):
    report.print_summary()
    texts = [page_text, capsys.readouterr().out, (output_directory / "summary.md").read_text()]
    assert all("Pass. The detector with the tracker Baseline meets" in " ".join(text.split()) for text in texts)


def test_page_keeps_calibration_and_failure_probability_tables(report, page_text):
    level_bin = next(level_bin for level_bin in report.specification["naive"].by_track.bins if level_bin.count)
    assert f"D-ECE is {report.detector.dece:.3f}" in page_text
    assert f"{level_bin.probability:.2f} {level_bin.failures}/{level_bin.count}" in page_text


def test_outputs_show_only_pooled_miss_rate(report, page_text, capsys):
    pooled, mean = report.trackers["baseline"].miss_rate, report.robustness["baseline"]["miss_rate"].cost
    assert mean > pooled + 0.02
    report.print_summary()
    for text in (page_text, capsys.readouterr().out):
        assert f"{pooled:.3f}" in text
        assert not re.search(rf"Baseline +{mean:.3f}", text)


def test_compare_has_same_values_as_evaluate(report, scenes):
    new_values = {row.name: row.new for row in compare(scenes, detections=["det/det.txt"] * 2).differences}
    tracker = report.trackers["naive"]
    expected = {name: getattr(tracker, name) for name in ("hota", "idf1", "mota", "false_tracks_per_hour")}
    expected |= {name: getattr(report.detector, name) for name in ("recall", "precision", "ap", "ap50")}
    assert {name: new_values[name] for name in expected} == pytest.approx(expected)


def test_page_shows_weakest_recording_despite_pass(page_text):
    assert f"The worst are {WEAK_SCENE_NAME} (miss rate" in page_text
    assert "1 of 12 for Miss rate &lt; 0.6" in page_text


def test_page_without_zone_never_mentions_runway(page_text):
    assert "runway" not in page_text.lower()


def test_saved_files_hold_no_absolute_path(scenes, output_directory):
    private_name = scenes[0].parents[1].name
    assert not [path.name for path in output_directory.iterdir() if private_name in path.read_text()]
    assert read_results(output_directory)["recordings"][0]["path"] == ".../scenes/street0"


def test_suggested_command_keeps_absolute_path_in_terminal(report, scenes):
    assert str(scenes[0].parent) in report.overview.next_steps[0].command


def test_table_without_rows_has_no_file(report, output_directory):
    assert all(len(path.read_text().splitlines()) > 1 for path in output_directory.glob("*.csv"))
    assert not (output_directory / "stress.csv").exists()
    assert load_results(output_directory).table("stress") == report.table("stress")


def test_overwrite_removes_only_stale_tables(report, tmp_path):
    (tmp_path / "stress.csv").write_text(",".join(report.table("stress")) + "\nfog\n")
    (tmp_path / "sweep.csv").write_text("user,data\n")
    report.save(tmp_path, overwrite=True)
    assert not (tmp_path / "stress.csv").exists()
    assert (tmp_path / "sweep.csv").read_text() == "user,data\n"
