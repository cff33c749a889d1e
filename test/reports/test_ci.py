from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support.scenes import write_street_scene

from sysuq_ros.core.text import escape_control_characters, escape_markdown
from sysuq_ros.reports.ci import CiRow, CiSummary

NAMES = st.text(st.sampled_from("\\`*_[]()<>|&~#$!@:.-+=/ \n\x00\x1b\x85\ufffeaw1") | st.characters(), min_size=1)


@given(NAMES)
@example("\ud800")
def test_ci_files_keep_any_name_as_text(tmp_path_factory, name):
    directory = tmp_path_factory.getbasetemp()
    text = f"x{name}x"
    CiSummary("compare", "fails", text, text, [CiRow(text, {"Metric": text}, "fails")], [text]).write(directory)
    assert ElementTree.parse(directory / "junit.xml").find(".//failure").text == escape_control_characters(text)
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse((directory / "summary.md").read_text())
    paragraphs = [token.children for token in tokens if token.type == "inline"]
    assert [[child.type for child in children] for children in paragraphs] == [["text"]] * 5
    expected = escape_control_characters(" ".join(text.split())).replace("\N{ZERO WIDTH SPACE}", "")
    assert paragraphs[3][0].content.replace("\N{ZERO WIDTH SPACE}", "") == expected


@pytest.mark.parametrize("text", ["@team", "#12", "https://example.org", "www.example.org", ":fire:", "%release"])
def test_escape_markdown_breaks_autolinks(text):
    assert text not in escape_markdown(text).replace("\\", "")


@pytest.fixture
def evaluate_scenes(sysuq):
    """A function that runs `evaluate` into out/, on scenes whose class name has a terminal escape sequence."""
    scenes = [write_street_scene(f"scene{seed}", seed, frames=40) for seed in range(3)]
    for scene in scenes:
        (scene / "gt/labels.txt").write_text("\x1b[32mperson\n")
    Path("study.yaml").write_text(f"recordings: {list(map(str, scenes))}\ndesigns: [naive]\n")
    return lambda *flags, status: sysuq("evaluate", "study.yaml", *flags, "-o", "out", "--overwrite", status=status)


def test_evaluate_writes_ci_files_only_for_requirements(evaluate_scenes):
    output = evaluate_scenes("--require", "recall>0.3", "--require", "miss_rate<0.001", status=1)
    assert "\x1b" not in output.out + output.err
    cases = ElementTree.parse("out/junit.xml").findall(".//testcase[@time='0']")
    failures = {case.get("name"): case.find("failure") for case in cases}
    assert list(failures) == ["overall", "detector: Recall > 0.3", "naive: Miss rate < 0.001"]
    assert failures["detector: Recall > 0.3"] is None
    assert "Measured: 0." in failures["naive: Miss rate < 0.001"].text
    assert Path("out/summary.md").read_text().startswith("### Fail.")

    evaluate_scenes(status=0)
    assert not {"junit.xml", "summary.md"} & {path.name for path in Path("out").iterdir()}
