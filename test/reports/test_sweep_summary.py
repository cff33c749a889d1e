import pytest

from sysuq_ros.evaluation.advisory_results import find_requirement_blind_spots
from sysuq_ros.evaluation.requirement_checks import SweptRequirement
from sysuq_ros.evaluation.robustness import Sweep
from sysuq_ros.evaluation.settings import RobustnessSettings
from sysuq_ros.reports.sweep_summary import describe_blind_spots

SETTINGS = RobustnessSettings(samples=5)  # brightness from -100 to 100
ALARM_FRACTIONS = [1.0, 0.0, 0.0, 0.0, 0.5]


@pytest.mark.parametrize(
    ("met", "expected_points", "expected_text"),
    [
        ([False, True, True, True, False], [[100]], "At 100 (grey levels)"),
        ([False, True, True, True, True], [], "every recording raises the alarm"),
        ([True] * 5, [], "no sample of the sweep causes a violation"),
        ([False] * 5, [], "Unknown"),
    ],
)
def test_blind_spot_is_violation_without_alarm(met, expected_points, expected_text):
    requirements = [SweptRequirement("Miss rate < 0.45", [None] * 5, met, met_unperturbed=met[2])]
    points = find_requirement_blind_spots(ALARM_FRACTIONS, requirements, SETTINGS)
    assert points == expected_points
    assert expected_text in describe_blind_spots(points, requirements, Sweep(None, ["grey levels"]))
