"""The files of a gate for continuous integration: junit.xml for the test report, and summary.md for a pull request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from xml.etree import ElementTree

from sysuq_ros.core.errors import format_options_as_flags
from sysuq_ros.core.text import escape_control_characters, escape_markdown
from sysuq_ros.reports.formatting import format_interval, format_metric
from sysuq_ros.reports.notes import merge_repeated_notes
from sysuq_ros.reports.verdicts import VERDICT_LABELS, Headline

if TYPE_CHECKING:
    from sysuq_ros.evaluation.requirement_checks import RequirementResult
    from sysuq_ros.metrics.confidence_intervals import Verdict

JUNIT_FILENAME = "junit.xml"
SUMMARY_FILENAME = "summary.md"
SUITE_PREFIX = "sysuq "


class CiRow(NamedTuple):
    name: str  # of the test case
    cells: Mapping[str, str]  # by heading
    verdict: Verdict | None  # None for a row that is no test case
    is_skipped: bool = False  # a test case that does not affect the overall verdict


@dataclass(frozen=True)
class CiSummary:
    command: str
    verdict: Verdict
    headline: str
    description: str
    rows: Sequence[CiRow]
    warnings: Sequence[str]

    @classmethod
    def from_requirements(
        cls, headline: Headline, description: str, requirements: Sequence[RequirementResult], warnings: Sequence[str]
    ) -> CiSummary:
        """Return the summary of `sysuq evaluate`, with a test case for each of `requirements`."""
        rows = []
        for requirement in requirements:
            subject = requirement.tracker or "detector"
            cells = {
                "Requirement": requirement.label,
                "Applies to": subject,
                "Measured": format_metric(requirement.measured),
                "Confidence interval": format_interval(requirement.interval),
                "Verdict": VERDICT_LABELS[requirement.verdict],
            }
            rows.append(CiRow(f"{subject}: {requirement.label}", cells, requirement.verdict))
        verdict = headline.verdict or "undecided"
        return cls("evaluate", verdict, str(headline), description, rows, warnings)

    def write(self, output_directory: Path) -> None:
        self._build_junit_tree().write(output_directory / JUNIT_FILENAME, encoding="utf-8", xml_declaration=True)
        (output_directory / SUMMARY_FILENAME).write_text(self._render_markdown(), encoding="utf-8")

    def _render_markdown(self) -> str:
        headings = list(self.rows[0].cells)
        lines = [
            f"### {escape_markdown(format_options_as_flags(self.headline))}",
            "",
            escape_markdown(format_options_as_flags(self.description)),
            "",
            f"| {' | '.join(headings)} |",
            "|---" + "|--:" * (len(headings) - 1) + "|",
            *(f"| {' | '.join(map(escape_markdown, row.cells.values()))} |" for row in self.rows),
            "",
            *(
                f"- Note: {escape_markdown(format_options_as_flags(warning))}"
                for warning in merge_repeated_notes(self.warnings)
            ),
        ]
        return "\n".join(lines).rstrip() + "\n"

    def _build_junit_tree(self) -> ElementTree.ElementTree:
        """Return a test case for the overall verdict, and for each row that has one. Only a pass is no failure."""
        suites = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(suites, "testsuite", name=SUITE_PREFIX + self.command, errors="0", time="0")
        self._add_test_case(suite, CiRow("overall", {}, self.verdict), format_options_as_flags(self.headline))
        for row in self.rows:
            if row.verdict or row.is_skipped:
                self._add_test_case(suite, row, "; ".join(f"{heading}: {cell}" for heading, cell in row.cells.items()))
        for attribute, path in (("tests", "*"), ("failures", "*/failure"), ("skipped", "*/skipped")):
            suite.set(attribute, str(len(suite.findall(path))))
        suites.attrib.update({name: suite.attrib[name] for name in ("tests", "failures", "errors", "time")})
        return ElementTree.ElementTree(suites)

    def _add_test_case(self, suite: ElementTree.Element, row: CiRow, message: str) -> None:
        """Some readers need `time`. GitLab shows the text of a failure, and other readers its `message`."""
        name, message = escape_control_characters(row.name), escape_control_characters(message)
        case = ElementTree.SubElement(suite, "testcase", classname=f"sysuq.{self.command}", name=name, time="0")
        if row.is_skipped:
            ElementTree.SubElement(case, "skipped", message=message)
        elif row.verdict != "holds":
            ElementTree.SubElement(case, "failure", type=str(row.verdict), message=message).text = message


def remove_ci_files(output_directory: Path) -> None:
    """Remove an earlier run's files, whose verdict would pass for that of a run without one. Keep another tool's."""
    junit_path = output_directory / JUNIT_FILENAME
    if junit_path.is_file() and f'<testsuite name="{SUITE_PREFIX}'.encode() in junit_path.read_bytes():
        junit_path.unlink()
        (output_directory / SUMMARY_FILENAME).unlink(missing_ok=True)
