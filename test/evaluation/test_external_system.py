import sys
from pathlib import Path

import pytest
import yaml

from sysuq_ros import evaluate
from sysuq_ros.evaluation import external_system
from sysuq_ros.evaluation.external_command import run_command

SYSTEM_NAME = "$a; b$"  # contains shell and Matplotlib syntax
COST_SCRIPT = """case $1 in
  -1.0) echo "out of range" >&2; exit 1 ;;
  1.0) exec sleep 600 ;;
  *) echo "log line"; echo $1 ;;
esac
"""


def write_study(directory, command, **settings):
    content = {"systems": {SYSTEM_NAME: command}, "parameters": {"x": [-1, 1]}, "threshold": 9, "acquisition": "grid"}
    path = Path(directory, "study.yaml")
    path.write_text(yaml.safe_dump(content | settings))
    return path


@pytest.fixture
def command_calls(monkeypatch):
    """The value of x in each command run. The study's timeout applies only at x = 1, so no other run can exceed it."""
    x_values = []

    def record_call(command, placeholders, working_directory, timeout_s):
        x_values.append(placeholders["x"])
        return run_command(command, placeholders, working_directory, timeout_s if placeholders["x"] == 1 else 600)

    monkeypatch.setattr(external_system, "run_command", record_call)
    return x_values


@pytest.fixture
def run_study(tmp_path, command_calls):
    """Evaluate COST_SCRIPT at the nominal point and five grid points. It fails at x = -1, and times out at x = 1."""
    (tmp_path / "cost.sh").write_text(COST_SCRIPT)

    def run(**settings):
        command_calls.clear()
        study_path = write_study(tmp_path, ["sh", "cost.sh", "{x}"], evaluations=5, timeout=0.05, **settings)
        return evaluate(study_path, allow_commands=True)

    return run


def test_commands_require_permission(sysuq):
    sysuq("evaluate", write_study(".", ["touch", "{x}"]), error="--allow-commands")


def test_cost_is_last_line_of_output(run_study):
    report = run_study()
    costs = dict(zip((x for (x,) in report.points), report.robustness[SYSTEM_NAME]["cost"].values, strict=True))
    assert costs == {-1: None, -0.5: -0.5, 0: 0, 0.5: 0.5, 1: None}


def test_failures_report_exit_status_or_timeout(run_study):
    exit_failure, timeout_failure = run_study().robustness[SYSTEM_NAME]["cost"].failures
    assert (exit_failure.point, timeout_failure.point) == ([-1], [1])
    assert "status 1: out of range" in exit_failure.reason
    assert "0.05 s" in timeout_failure.reason


def test_set_excludes_neighborhood_of_failures(run_study):
    assert run_study().robustness[SYSTEM_NAME]["cost"].size == pytest.approx(0.75, abs=0.01)


def test_costs_are_not_cached_without_depends_on(run_study, command_calls):
    for _ in range(2):
        run_study()
        assert len(command_calls) == 6


def test_only_failures_are_rerun_with_depends_on(run_study, command_calls):
    run_study(depends_on=[])
    assert len(command_calls) == 6
    run_study(depends_on=[])
    assert sorted(command_calls) == [-1, 1]


def test_editing_command_file_invalidates_cache(run_study, command_calls, tmp_path):
    run_study(depends_on=[])
    (tmp_path / "cost.sh").write_text(COST_SCRIPT + "\n")
    run_study(depends_on=[])
    assert len(command_calls) == 6


def test_failure_at_nominal_point_is_excluded_from_set(tmp_path):
    command = [sys.executable, "-S", "-c", "print(0 / {x})"]
    report = evaluate(write_study(tmp_path, command, evaluations=4), allow_commands=True)
    cost = report.robustness[SYSTEM_NAME]["cost"]
    assert [failure.point for failure in cost.failures] == [[0]]
    assert "ZeroDivisionError" in report.render_html()
    assert report.sets[SYSTEM_NAME].contains([0, 0.5]).tolist() == [False, True]
    assert cost.size == pytest.approx(5 / 6, abs=0.01)  # the nearest samples are at -1/3 and 1/3


def test_cache_directory_is_relative_to_study_file(sysuq):
    Path("study").mkdir()
    study_path = write_study("study", ["echo", "{x}"], evaluations=3, acquisition="rmile", cache={"folder": "costs"})
    sysuq("evaluate", study_path, "--allow-commands")
    assert (Path("study/costs").exists(), Path("costs").exists()) == (True, False)
