import pytest

from sysuq_ros.reports.formatting import format_percent


@pytest.mark.parametrize(
    ("fraction", "expected"),
    [(0, "0%"), (0.0004, "under 0.1%"), (0.123, "12.3%"), (0.9996, "over 99.9%"), (1, "100%")],
)
def test_format_percent_never_rounds_to_zero_or_hundred(fraction, expected):
    assert format_percent(fraction) == expected
