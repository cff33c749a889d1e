import numpy as np

from sysuq_ros.core.errors import format_options_as_flags, format_options_as_parameters


def test_options_are_formatted_for_each_interface():
    assert format_options_as_flags("set `frame_rate=`") == "set --frame-rate"
    assert format_options_as_parameters("set `frame_rate=`") == "set the parameter frame_rate"


def test_memory_error_is_reported_in_one_line(sysuq, monkeypatch):
    monkeypatch.setattr("sysuq_ros.recordings.reader.describe_recording", lambda *_: np.empty(2**60, np.uint8))
    sysuq("info", "recording", error="memory")
