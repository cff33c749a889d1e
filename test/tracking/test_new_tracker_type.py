import re
import subprocess
import sys
from pathlib import Path

from support.scenes import read_results, write_street_scene

REPOSITORY_ROOT = Path(__file__).parents[2]
# The working directory's module takes precedence, so only the kernels that depend on it are compiled again.
PATCHED_MAIN = "import os, sysuq_ros.tracking as t; t.__path__.insert(0, os.getcwd()); import sysuq_ros.__main__"


def apply_patch(source, patch):
    for hunk in patch.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before, after = ("".join(line[1:] for line in lines if line[0] != excluded) for excluded in "+-")
        assert source.count(before) == 1
        source = source.replace(before, after)
    return source


def test_documented_tracker_type_example_appears_in_report(tmp_path):
    page = (REPOSITORY_ROOT / "docs/reference/development.md").read_text()
    (patch,) = re.findall(r"```diff\n(.*?)```", page, re.DOTALL)
    source = (REPOSITORY_ROOT / "sysuq_ros/tracking/tracker_types.py").read_text()
    (tmp_path / "tracker_types.py").write_text(apply_patch(source, patch))

    write_street_scene(tmp_path / "scene")
    subprocess.run([sys.executable, "-c", PATCHED_MAIN, "evaluate", "scene", "--out", "out"], cwd=tmp_path, check=True)
    results = read_results(tmp_path / "out")
    assert results["trackers"]["cautious"]["miss_rate"] > results["trackers"]["naive"]["miss_rate"]  # confirms later
    assert "cautious" in results["specification"]
    assert "<td>Cautious</td>" in (tmp_path / "out/report.html").read_text()
