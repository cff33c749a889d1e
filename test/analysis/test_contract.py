import json
from pathlib import Path

import numpy as np
import pytest
from support.stored import STORED_DIRECTORY

LIMIT_FLAGS = ("--threshold", 0.5, "--alpha", 0.1)


def write_cost_table(path, row_count, high_level_fraction, failure_rates=(0.01, 0.3), has_costs=True, seed=1):
    """Write a table with the levels 0 and 0.5, which fail at `failure_rates`."""
    rng = np.random.default_rng(seed)
    level_indices = (rng.random(row_count) < high_level_fraction).astype(int)
    columns = {"cost": rng.random(row_count) < np.take(failure_rates, level_indices)} if has_costs else {}
    columns["l"] = level_indices / 2
    np.savetxt(path, np.column_stack(list(columns.values())), "%g", ",", header=",".join(columns), comments="")
    return path


@pytest.fixture
def spec_result(sysuq):
    """The output of `sysuq spec`, which also writes contract.json."""
    table_path = write_cost_table("old.csv", 20_000, 0.1, seed=0)
    return json.loads(sysuq("spec", table_path, *LIMIT_FLAGS, "-o", "contract.json", "--json").out)


@pytest.fixture
def check_table(sysuq, spec_result):
    def run_check(table_path, status=0):
        return json.loads(sysuq("check", "contract.json", table_path, "--json", status=status).out)

    return run_check


def test_spec_estimates_failure_probability(spec_result):
    assert spec_result["verdict"] == "holds"
    assert spec_result["probability"] == pytest.approx(0.039, abs=0.005)


@pytest.mark.parametrize(("has_costs", "expected"), [(False, "untested"), (True, "not contradicted")])
def test_check_tests_assumption_only_with_costs(check_table, has_costs, expected):
    assert check_table(write_cost_table("new.csv", 5000, 0.1, has_costs=has_costs))["assumption"] == expected


def test_check_fails_on_shift_to_high_level(check_table):
    assert check_table(write_cost_table("new.csv", 5000, 0.6, has_costs=False), status=1)["verdict"] == "fails"


def test_check_is_undecided_on_few_rows(check_table):
    assert check_table(write_cost_table("new.csv", 20, 0.1, has_costs=False), status=3)["verdict"] == "undecided"


def test_check_detects_changed_failure_rates(check_table):
    result = check_table(write_cost_table("new.csv", 5000, 0.1, failure_rates=(0.04, 0.3)), status=3)
    assert result["assumption"] == "broken"
    assert (result["predicted"]["verdict"], result["measured"]["verdict"]) == ("holds", "holds")


def test_check_reports_rows_in_unknown_bins(sysuq, check_table):
    Path("new.csv").write_text("l\n" + "0.9\n" * 500)
    assert check_table("new.csv", status=3)["unknown_share"] == 1
    assert "100% of the rows" in sysuq("check", "contract.json", "new.csv", status=3).out


def test_check_reads_format_1_contract(sysuq):
    output = sysuq("check", STORED_DIRECTORY / "contract-1.json", write_cost_table("new.csv", 5000, 0.1), "--json").out
    assert json.loads(output)["verdict"] == "holds"


@pytest.mark.parametrize(
    ("table_text", "expected_error"),
    [
        ("cost,level\n0,0", "--level"),
        ("cost,l,gruop\n0,0,a", "'group'"),
        ("cost,l,group\n0,0,a\n0,0,\n", "line 3: group"),
        ("cost,l\nnan,0", "nan"),
        ("cost;l\n1,234;0.5", "line 2: '1,234'"),
        ("cost,l\n0,5,0,25", "line 2"),
    ],
)
def test_spec_rejects_invalid_table(sysuq, table_text, expected_error):
    Path("table.csv").write_text(table_text)
    sysuq("spec", "table.csv", *LIMIT_FLAGS, error=expected_error)
