import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.stats import binom, binomtest
from support.studies import simulate_studies

from sysuq_ros import InputError, specification

LIMITS = {"threshold": 0.5, "alpha": 0.1}
DAY_COLUMNS = (np.zeros(500), np.zeros(500), ["day"] * 500)
BIN_ROW_COUNTS = np.array([500, 300, 150, 50])
BIN_FAILURE_COUNTS = np.array([5, 15, 15, 20])


@pytest.fixture(scope="module")
def two_scenario_result():
    costs = [0] * 40 + [0.5] * 5 + [0, 1, np.inf]
    levels = [[0.04, 1]] * 40 + [[0.06, 1]] * 5 + [[0.3, 0]] * 3
    return specification(costs, levels, ["a"] * 45 + ["B"] * 3, bin_width=[0.1, 1], **LIMITS)


@pytest.fixture(scope="module")
def four_bin_result():
    counts = zip(BIN_ROW_COUNTS, BIN_FAILURE_COUNTS, strict=True)
    costs = np.concatenate([np.arange(row_count) < failure_count for row_count, failure_count in counts])
    return specification(costs, np.repeat([0, 0.1, 0.2, 0.3], BIN_ROW_COUNTS), **LIMITS)


def test_specification_bins_by_scenario_and_level(two_scenario_result):
    assert [(cell.z, cell.level, cell.count, cell.failures) for cell in two_scenario_result.bins] == [
        ("a", (0, 1), 40, 0),
        ("a", (0.1, 1), 5, 0),
        ("b", (0.3, 0), 3, 2),
    ]


def test_upper_bounds_equal_clopper_pearson(two_scenario_result):
    result = two_scenario_result
    assert result.bins[2].upper_bound == pytest.approx(binomtest(2, 3, alternative="less").proportion_ci().high)
    assert result.upper_bound == pytest.approx(binomtest(2, 48, alternative="less").proportion_ci().high)


def test_specification_counts_groups_as_units():
    result = specification(np.zeros(1200), np.zeros(1200), group=np.arange(1200) % 12, **LIMITS)
    assert result.upper_bound == pytest.approx(1 - 0.05 ** (1 / 12))
    assert (result.rows.verdict, result.verdict, result.more_units) == ("holds", "undecided", 29 - 12)


def test_scenario_without_rows_counts_as_failing():
    assert specification(*DAY_COLUMNS, p_z={"day": 0.99, "night": 0.01}, **LIMITS).verdict == "holds"
    result = specification(*DAY_COLUMNS, p_z={"day": 0.8, "night": 0.2}, **LIMITS)
    assert (result.probability, result.verdict, result.more_units) == (pytest.approx(0.2), "undecided", None)


def test_specification_rejects_scenario_missing_from_p_z():
    with pytest.raises(InputError, match=r"P\(z\).*'day'"):
        specification(*DAY_COLUMNS, p_z={"night": 1}, **LIMITS)


@pytest.mark.parametrize("bin_width", [0, -1, np.nan])
def test_specification_rejects_non_positive_bin_width(bin_width):
    with pytest.raises(InputError, match=f"bin_width=.*{bin_width}"):
        specification([0, 1], [0, 1], bin_width=bin_width, **LIMITS)


@pytest.mark.parametrize(("option", "value"), [("threshold", np.inf), ("alpha", 1.5), ("confidence", 0.4)])
def test_specification_rejects_invalid_limit(option, value):
    with pytest.raises(InputError, match=f"{option}=.*{value}"):
        specification([0, 1], [0, 1], **LIMITS | {option: value})


def test_largest_shift_equals_linear_program(four_bin_result):
    rates = BIN_FAILURE_COUNTS / BIN_ROW_COUNTS
    # The variables are the mass added to each bin, followed by the mass removed from each bin.
    worst_case = linprog(
        np.r_[-rates, rates],
        A_ub=[[1] * 4 + [0] * 4],
        b_ub=[four_bin_result.largest_shift],
        A_eq=[[1] * 4 + [-1] * 4],
        b_eq=[0],
        bounds=[(0, 1)] * 4 + [(0, fraction) for fraction in BIN_ROW_COUNTS / 1000],
    )
    assert four_bin_result.probability - worst_case.fun == pytest.approx(0.1)


def test_largest_bin_fraction_reaches_alpha(four_bin_result):
    max_fraction = four_bin_result.bins[3].largest_share
    assert max_fraction * 0.4 + (1 - max_fraction) * 35 / 950 == pytest.approx(0.1)
    assert four_bin_result.bins[0].largest_share == 1


def test_assured_shift_equals_margin_to_upper_bound(four_bin_result):
    assert four_bin_result.assured_shift == pytest.approx(0.1 - four_bin_result.upper_bound)


def test_upper_bound_has_nominal_coverage():
    coverage, pass_rates, _ = np.array(list(simulate_studies(400).values())).T
    assert coverage.mean() >= 0.95
    assert pass_rates.mean() <= 0.05
    # The bound is exact for independent rows, so the sample coverage varies around 0.95.
    assert coverage.min() >= binom.ppf(0.002, 400, 0.95) / 400


def test_verdict_has_power_well_below_alpha():
    rng = np.random.default_rng(0)
    results = [specification(rng.random(1000) < 0.02, rng.random(1000), threshold=0.5, alpha=0.05) for _ in range(100)]
    assert np.mean([result.verdict == "holds" for result in results]) >= 0.9
