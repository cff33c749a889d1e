import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from support.browser import inspect_page
from support.manual import REPOSITORY_ROOT, read_example_blocks, split_commands
from support.scenes import read_results

PAGES = [*REPOSITORY_ROOT.glob("*.md"), *(REPOSITORY_ROOT / "docs").rglob("*.md")]


@pytest.fixture
def run_page(sysuq, monkeypatch):
    """A function that runs a page's examples as in a clone, and returns their output with normalized whitespace.

    Each command must exit with the status in its comment, or else with 0.
    """
    for name in ("bags", "config", "sysuq_ros"):
        Path(name).symlink_to(REPOSITORY_ROOT / name)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    def run_command(command):
        words = shlex.split(command, comments=True)[1:]
        status_match = re.search(r"# exit status (\d)", command)
        arguments = [path for word in words for path in (sorted(Path().glob(word)) if "*" in word else [word])]
        return sysuq(*arguments, status=int(status_match[1]) if status_match else 0).out

    def run_examples(page):
        outputs = []
        for block in read_example_blocks(page):
            if filename_match := re.match(r"# (\S+\.(?:py|yaml))\n", block.text):
                Path(filename_match[1]).write_text(block.text)
            elif block.language == "python":
                exec(block.text, {})
            elif block.language == "sh":
                commands = [command for command in split_commands(block) if not command.startswith(("make", "source"))]
                outputs += map(run_command, commands)
        return " ".join(" ".join(outputs).split())

    return run_examples


def test_readme_examples_run(run_page):
    assert "Alarm from frame 2" in run_page("README.md")
    assert Path("first-look/report.html").exists()


def test_evaluate_page_examples_run(run_page):
    assert "Miss rate < 0.45 0.196 0.083 to 0.519 Not enough data" in run_page("docs/evaluate.md")
    assert [result["verdict"] for result in read_results("required")["requirements"]] == ["holds", "fails"]
    assert read_results("stress")["stress"].keys() == {"fog", "defocus"}
    assert read_results("unlabelled")["stress"].keys() == {"fog", "dirt"}


def test_compare_page_examples_run(run_page):
    run_page("docs/compare.md")
    assert [read_results(name)["verdict"] for name in ("comparison", "same")] == ["fails", "holds"]


def test_tune_page_examples_run(run_page):
    assert "Not enough data" in run_page("docs/tune.md")
    assert "tuned" in read_results("checked")["trackers"]


def test_calibrate_page_examples_run(run_page):
    assert re.search("No alarm in 45 frames.* Alarm from frame 2", run_page("docs/calibrate.md"))


def test_own_system_page_examples_run(run_page, tmp_path):
    run_page("docs/own-system.md")
    summaries = {name: sets["cost"] for name, sets in read_results("robustness")["robustness"].items()}
    assert 0.1 < summaries["bold"]["size"] < summaries["cautious"]["size"] < 1
    assert summaries["bold"]["cost"] < summaries["cautious"]["cost"]
    page = inspect_page(Path("robustness/report.html"), tmp_path / "browser")
    assert len(page["images"]) == 2
    assert all(page["images"])


def test_api_page_matches_docstrings(capsys):
    runpy.run_path(str(REPOSITORY_ROOT / "scripts/api_page.py"), run_name="__main__")
    assert capsys.readouterr().out == (REPOSITORY_ROOT / "docs/reference/api.md").read_text(), "run `make docs`"


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_internal_links_resolve():
    broken_links = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert not broken_links
