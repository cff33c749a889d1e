import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from support import models
from support.manual import REPOSITORY_ROOT
from support.scenes import write_squares_scene

import sysuq_ros
from sysuq_ros import Detector, DetectorSettings, InputError, calibrate, compare, evaluate, tune
from sysuq_ros.api.options import DatasetOptions, ReaderOptions
from sysuq_ros.api.settings import SECTION_BY_OPTION, build_settings
from sysuq_ros.api.study_file import load_study
from sysuq_ros.core.errors import format_options_as_parameters
from sysuq_ros.datasets.settings import DatasetSettings
from sysuq_ros.evaluation.settings import (
    CalibrationSettings,
    EvaluationSettings,
    ReplaySettings,
    TrackExportSettings,
    TrackingRunSettings,
    TuningSettings,
)
from sysuq_ros.monitor.settings import MonitorSettings
from sysuq_ros.recordings.source import ReaderSettings

BAG = REPOSITORY_ROOT / "bags/gusts_clear"


@pytest.fixture
def study(tmp_path):
    path = tmp_path / "study.yaml"
    path.write_text(
        "recordings: [flight]\nstreams: {start: 1, end: 5}\nrequirements: [miss_rate<0.3]\n"
        "specification: {alpha: 0.2, threshold: 0.3}\ncalibration: calibration.json\ntitle: Night\n"
    )
    return load_study(path)


def get_keywords(function):
    return set(inspect.signature(function).parameters)


def test_option_types_cover_settings_fields():
    assert ReaderOptions.__annotations__.keys() == ReaderSettings.model_fields.keys() - {"detections", "tracks"}
    dataset_fields = {*DatasetSettings.model_fields, *DetectorSettings.model_fields} - {"recordings", "model"}
    assert DatasetOptions.__annotations__.keys() == ReaderOptions.__annotations__.keys() | dataset_fields


def test_evaluate_accepts_every_study_key():
    keywords = get_keywords(evaluate) | DatasetOptions.__annotations__.keys()
    assert EvaluationSettings.model_fields.keys() <= keywords


def test_calibrate_accepts_every_monitor_setting():
    assert MonitorSettings.model_fields.keys() <= get_keywords(calibrate)


def test_section_options_do_not_shadow_study_keys():
    assert not SECTION_BY_OPTION.keys() & EvaluationSettings.model_fields.keys()


@pytest.mark.parametrize(
    "settings_type",
    [
        DatasetSettings,
        TrackingRunSettings,
        TrackExportSettings,
        EvaluationSettings,
        TuningSettings,
        CalibrationSettings,
        ReplaySettings,
    ],
)
def test_study_file_serves_every_command(study, settings_type):
    settings = build_settings(settings_type, study, {})
    assert (settings.recordings[0].path, settings.streams.end) == (study.file.path.parent / "flight", 5)


def test_option_overrides_only_its_key(study):
    settings = build_settings(EvaluationSettings, study, {"alpha": 0.05, "end": 9, "start": None})
    assert (settings.specification.alpha, settings.specification.threshold) == (0.05, 0.3)
    assert (settings.streams.start, settings.streams.end) == (1, 9)


def test_option_overrides_section_argument(study):
    settings = build_settings(EvaluationSettings, study, {"alpha": 0.05, "specification": {"alpha": 0.5}})
    assert settings.specification.alpha == 0.05


def test_default_min_score_depends_on_model_option(tmp_path):
    (tmp_path / "study.yaml").write_text("recordings: [flight]\ndetector: {device: cpu}")
    study = load_study(tmp_path / "study.yaml")
    assert build_settings(EvaluationSettings, study, {}).detector.min_score == 0
    assert build_settings(EvaluationSettings, study, {"model": "detector.onnx"}).detector.min_score == 0.2


def test_require_option_extends_study_requirements(study):
    settings = build_settings(TuningSettings, study, {"require": "mota>0.5"})
    assert [requirement.metric for requirement in settings.requirements] == ["miss_rate", "mota"]


def test_build_settings_does_not_modify_study(study):
    expected = build_settings(EvaluationSettings, study, {})
    build_settings(EvaluationSettings, study, {"alpha": 0.05, "require": "mota>0.5", "perturbation": "fog", "end": 9})
    assert build_settings(EvaluationSettings, study, {}) == expected


def test_study_file_is_parsed_once(sysuq, monkeypatch):
    Path("study.yaml").write_text(f"recordings: [{BAG}]")
    reads = []
    original_read_text = Path.read_text

    def record_read(path, *arguments, **keywords):
        reads.append(path.name)
        return original_read_text(path, *arguments, **keywords)

    monkeypatch.setattr(Path, "read_text", record_read)
    sysuq("evaluate", "study.yaml", "--dry-run")
    assert reads.count("study.yaml") == 1


def test_study_file_with_recordings_is_rejected(study):
    with pytest.raises(InputError, match=r"study\.yaml"):
        evaluate([BAG, study.file.path])


@pytest.mark.parametrize(
    ("function", "option"), [(compare, "sweep"), (compare, "tracks"), (tune, "fitted"), (calibrate, "designs")]
)
def test_option_of_other_command_is_rejected(function, option):
    with pytest.raises(InputError, match=f"{function.__name__}.*'{option}'"):
        function(BAG, **{option: "value"})


def test_misspelled_option_is_rejected_with_suggestion():
    with pytest.raises(InputError, match=r"'modle'.*'model'"):
        evaluate(BAG, modle="detector.onnx")


def test_tune_rejects_trial_count_out_of_range():
    with pytest.raises(InputError, match="`trials=` is 39"):
        tune(BAG, trials=39)


def test_error_names_option_in_syntax_of_each_interface(sysuq):
    model = models.save_constant_model("model.onnx", {"output": np.zeros((1, 5, 9))})
    with pytest.raises(InputError, match="`layout=`") as error:
        Detector(model)
    assert "the parameter layout" in format_options_as_parameters(str(error.value))
    sysuq("evaluate", write_squares_scene("scene"), "--model", model, error="--layout")
    assert Detector(model, layout="yolov8").layout_name == "yolov8"


def test_library_messages_contain_no_flags():
    package_directory = Path(sysuq_ros.__file__).parent
    allowed = ("`sysuq ", "|| sysuq ", "--memory-limit")  # quoted and shell commands, and a flag of Dask
    lines = [
        line
        for path in package_directory.rglob("*.py")
        if path.relative_to(package_directory).parts[0] not in ("cli", "nodes", "ros")
        for line in path.read_text().splitlines()
        if re.search(r'[ ("]--[a-z]', line) and not any(text in line for text in allowed)
    ]
    assert lines == []
