"""The search for each perturbation's breaking point."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import models
from support.browser import inspect_page
from support.scenes import read_results, write_squares_scene

from sysuq_ros import evaluate
from sysuq_ros.evaluation.settings import RobustnessSettings
from sysuq_ros.evaluation.stress_search import build_severity_levels, find_breaking_points, get_identity_amount
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL
from sysuq_ros.perturbations.registry import BUILTIN_PERTURBATIONS

SAMPLE_BAG = Path(__file__).parents[2] / "bags/noon_truck_crossing"


@pytest.fixture
def squares_options(tmp_path):
    return {
        "recordings": [write_squares_scene(tmp_path / str(seed), seed) for seed in range(2)],
        "model": models.save_bright_cell_detector(tmp_path / "model.onnx"),
    }


@given(st.sampled_from(list(BUILTIN_PERTURBATIONS.values())), st.integers(0, 25), st.integers(0, 25))
def test_search_converges_from_any_coarse_estimate(perturbation_type, true_index, estimated_index):
    levels = build_severity_levels(perturbation_type, 640, RobustnessSettings(sweep=False))[0]

    def make_measurement(first_breaking):
        return lambda chains: [levels.amounts.index(chain[0].amount) >= first_breaking for chain in chains]

    probe = SimpleNamespace(
        is_inferred=lambda _: False,
        measure_effects=make_measurement(true_index),
        estimate_effects=make_measurement(estimated_index),
        is_breaking=bool,
    )
    ((search,),) = find_breaking_points([[levels]], probe)
    amount = levels.get_amount(search.measured.first_breaking)
    if true_index >= len(levels.amounts):
        assert amount is None
    else:
        assert search.measured.last_holding < true_index <= search.measured.first_breaking
        error = abs(amount - levels.amounts[true_index])
        assert search.measured.first_breaking - true_index <= 1 or error <= levels.grid_step * 1.001
    assert len(search.effects) <= (2 if true_index == estimated_index else 9)


def test_stress_test_matches_sweeps_at_third_of_their_cost(squares_options, inferences):
    options = squares_options | {"require": ["baseline.miss_rate<0.4"], "designs": ["baseline"], "cache": {"max_gb": 0}}
    stress = evaluate(**options, perturbation="all").stress
    assert 48 < len(inferences) <= len(BUILTIN_PERTURBATIONS) * 11 * 48 / 3
    assert stress.keys() == BUILTIN_PERTURBATIONS.keys()
    assert stress["brightness"].breaks_at == -80  # squares of 175 fall under the cut-off at 111
    severities = [point.severity or np.inf for point in stress.values()]
    assert severities == sorted(severities)
    for name in ("contrast", "cover", "defocus", "exposure"):
        swept = evaluate(**options, robustness={"perturbation": name})
        amounts = np.ravel(swept.sweep.points)
        breaking_amounts = amounts[np.array(swept.robustness["baseline"]["miss_rate"].sample_mean) >= 0.4]
        if len(breaking_amounts):
            identity = get_identity_amount(BUILTIN_PERTURBATIONS[name])
            expected = breaking_amounts[np.abs(breaking_amounts - identity).argmin()]
            assert abs(stress[name].breaks_at - expected) <= np.diff(amounts).max() + 1e-9
        else:
            assert stress[name].breaks_at is None or not amounts[0] <= stress[name].breaks_at <= amounts[-1]


def test_breaking_point_moves_earlier_for_worse_detector(squares_options):
    options = squares_options | {"perturbation": ["brightness", "fog"], "require": ["recall>0.7"]}
    points = [evaluate(**options, min_score=min_score).stress["brightness"] for min_score in (0.2, 0.9, 0.994)]
    assert points[0].breaks_at < points[1].breaks_at < points[2].breaks_at == 0
    assert (points[2].criterion, points[2].broken) == ("halving", ["recall>0.7"])


def test_stress_table_reports_monitor_alarms(sysuq, tmp_path):
    options = ("--model", RUNWAY_MODEL, "--calibration", RUNWAY_CALIBRATION, "--require", "naive.miss_rate<0.6")
    perturbations = ("--perturbation", "gaussian_noise", "--perturbation", "defocus")
    sysuq("evaluate", SAMPLE_BAG, *options, *perturbations, "-o", "out", status=3)
    stress = read_results()["stress"]
    assert stress.keys() == {"gaussian_noise", "defocus"}
    for point in stress.values():
        assert (point["flagged_clean"], point["flagged"]) == (0, 1)
        assert point["hazard_share"] is not None
    page = inspect_page(Path("out/report.html"), tmp_path / "browser", width=400)
    assert "Monitor warns" in page["text"]
    assert not page["overflow"]
