import html
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pandas
import pytest
from matplotlib.figure import Figure
from support.manual import REPOSITORY_ROOT
from support.scenes import write_mot_sequence, write_street_scene

from sysuq_ros import InputError, TrackerSettings, calibrate, evaluate
from sysuq_ros.core import spill

SAMPLE_BAGS = sorted((REPOSITORY_ROOT / "bags").glob("*/metadata.yaml"))
MARKUP_NAME = '"><script>'


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The report on two recordings whose files have since been deleted."""
    directory = tmp_path_factory.mktemp("recordings")
    paths = [write_street_scene(directory / MARKUP_NAME, 1), write_street_scene(directory / "second", 2)]
    report = evaluate(paths, tracker=TrackerSettings(window=3))
    shutil.rmtree(directory)
    return report


def test_evaluate_saves_same_files_as_command(sysuq):
    sysuq("evaluate", *SAMPLE_BAGS, "--alpha", 0.2, "--class-map", "vehicle=vehicle", "--out", "command")
    evaluate(SAMPLE_BAGS, alpha=0.2, class_map={"vehicle": "vehicle"}).save("python")
    assert read_files("python") == read_files("command")


def test_calibrate_saves_same_file_as_command(sysuq):
    sysuq("calibrate", *SAMPLE_BAGS, "--error-rate", 0.2, "-o", "command.json")
    report = calibrate(SAMPLE_BAGS, error_rate=0.2)
    report.save("python.json")
    assert Path("python.json").read_bytes() == Path("command.json").read_bytes()
    assert len(pandas.DataFrame(report.table("statistics"))) == 3 * 54
    assert "drift" in report._repr_html_()


def test_evaluate_accepts_settings_object_as_section(report):
    assert report.settings.tracker.window == 3


def test_report_saves_without_recording_files(report, tmp_path):
    report.save(tmp_path / "out")
    assert (tmp_path / "out/report.html").exists()


def test_report_save_rejects_existing_output(report, tmp_path):
    (tmp_path / "results.json").touch()
    with pytest.raises(InputError, match=tmp_path.name):
        report.save(tmp_path)


def test_report_tables_match_fields(report):
    tables = {name: pandas.DataFrame(report.table(name)) for name in report.get_table_builders()}
    assert tables["trackers"].set_index("tracker").hota["naive"] == report.trackers["naive"].hota
    detections = tables["detections"]
    assert (detections.outcome == "true").mean() == pytest.approx(report.detector.precision)
    assert detections.groupby("recording").size()[MARKUP_NAME] == report.recordings[0].detections


def test_report_figure_displays_in_notebook(report):
    figure = report.figure("reliability")
    assert isinstance(figure, Figure)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_report_rejects_unavailable_figure(report):
    with pytest.raises(InputError, match="'sublevel_sets'"):
        report.figure("sublevel_sets")


def test_report_notebook_view_escapes_page(report):
    view = report._repr_html_()
    assert view.count("<") == 2  # the two tags of the iframe
    assert html.unescape(view.split('"')[1]) == report.render_html()


def test_report_repr_is_short(report):
    assert len(repr(report)) < 400


def test_evaluate_memory_does_not_grow_with_recording_count(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "IN_MEMORY_BYTES_PER_ROW", 0)
    frames, objects = np.divmod(np.arange(200 * 100), 100)

    def write_crowd(index):
        truth = np.column_stack((frames + 1, objects + 1, 100 * objects, 0 * objects + index, [[50, 50]] * len(frames)))
        return write_mot_sequence(tmp_path / str(index), 200, truth, np.column_stack((truth, 0.9 + 0 * frames)))

    def measure_peak_bytes(paths):
        tracemalloc.start()
        evaluate(paths)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    paths = [write_crowd(index) for index in range(8)]
    evaluate(paths[:2])  # loads the kernels
    recording_bytes = 2 * len(frames) * 64
    assert measure_peak_bytes(paths) - measure_peak_bytes(paths[:2]) < recording_bytes
