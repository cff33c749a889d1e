from pathlib import Path

import pytest

from sysuq_ros.evaluation.settings import EvaluationSettings
from sysuq_ros.reports.paths import PathShortener


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/mnt/team/flights/one", ".../flights/one"),
        ("sysuq tune '/mnt/team/flights/one' --labels /srv/gt.txt", "sysuq tune '.../flights/one' --labels .../gt.txt"),
        ("{cwd}/bags/one (COCO)", "bags/one (COCO)"),
        ("{cwd}", "."),
        ("/home/pilot/model.onnx", "~/model.onnx"),
        ("/camera/detections", "/camera/detections"),
        ("/mnt/teammate/one and other/mnt/team/one", "/mnt/teammate/one and other/mnt/team/one"),
    ],
)
def test_path_shortener_rewrites_only_known_directories(tmp_path, monkeypatch, text, expected):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/pilot")
    streams = {"labels": "/srv/gt.txt", "detections": "/camera/detections"}
    shortener = PathShortener(EvaluationSettings(recordings=["/mnt/team/flights/one"], streams=streams))
    assert shortener.shorten({"paths": [text.format(cwd=Path.cwd())]}) == {"paths": [expected]}
