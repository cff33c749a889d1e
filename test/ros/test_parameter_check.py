import pytest
import yaml

from sysuq_ros import InputError
from sysuq_ros.ros.parameter_check import (
    NodeParameterNames,
    ParameterSection,
    ParameterSources,
    check_parameter_names,
    find_unmatched_sections,
)

PARAMETERS_BY_NODE = {"monitor": {"latch", "timeout"}, "tracker": {"design", "timeout"}, "dashboard": {"width"}}


@pytest.fixture
def check(tmp_path):
    """A function that checks a process of a monitor and a tracker, given a file's sections or `-p` arguments."""

    def check_sources(*assignments, sections=None):
        arguments = [argument for assignment in assignments for argument in ("-p", assignment)]
        if sections:
            document = {pattern: {"ros__parameters": values} for pattern, values in sections.items()}
            (tmp_path / "params.yaml").write_text(yaml.safe_dump(document))
            arguments += ["--params-file", str(tmp_path / "params.yaml")]
        sources = ParameterSources.from_arguments(arguments)
        nodes = [
            NodeParameterNames(node_name, PARAMETERS_BY_NODE[node_name], get_override_names(sources, node_name))
            for node_name in ("monitor", "tracker")
        ]
        check_parameter_names(sources, nodes, lambda: iter(PARAMETERS_BY_NODE.items()))

    return check_sources


def get_override_names(sources, node_name):
    sections = [section for section in sources.sections if section.node_name in (None, node_name)]
    return {name for section in sections for name in section.parameter_names}


@pytest.mark.parametrize(
    ("assignment", "reason"),
    [
        ("monitor:latched:=true", "'latched': did you mean 'latch'"),
        ("desing:=naive", "'desing': did you mean 'design'"),
        ("Latch:=true", "'Latch': did you mean 'latch'"),
        ("tracker:latch:=true", "'latch' has no effect here: give it to monitor"),
        ("width:=500", "'width' has no effect here: give it to dashboard"),
        ("moniter:latch:=true", "'moniter'.*did you mean 'monitor'"),
    ],
)
def test_check_rejects_command_line_parameter_without_effect(check, assignment, reason):
    with pytest.raises(InputError, match=reason):
        check(assignment)


@pytest.mark.parametrize(
    ("sections", "reason"),
    [
        ({"/**": {"widht": 500}}, "'widht': did you mean 'width'"),
        ({"/**/monitor": {"design": "naive"}}, "'design' has no effect here"),
        ({"/**/monitor": {"latch": {"enabled": True}}}, "'latch.enabled'"),
        ({"/**/trakcer": {"design": "naive"}}, "'trakcer': did you mean 'tracker'"),
        ({"monitor_node": {"latch": True}}, "'monitor_node': did you mean 'monitor'"),
    ],
)
def test_check_rejects_file_parameter_without_effect(check, sections, reason):
    with pytest.raises(InputError, match=reason):
        check(sections=sections)


def test_check_accepts_parameter_of_another_node_in_process(check):
    check("latch:=true", "tracker:design:=naive", "timeout:=a:b")


def test_check_accepts_file_shared_with_other_processes(check):
    check(
        sections={
            "/**": {"width": 500, "latch": True},
            "/**/dashboard": {"width": 500},
            "/**/tracker2": {"design": "naive"},
            "/**/tracer": {"log_level": 3},
            "/camera_driver": {"exposure": 3},
        }
    )


@pytest.mark.parametrize(("name", "reason"), [("latch", "write -p latch"), ("latched", "did you mean 'latch'")])
def test_check_rejects_command_line_parameter_that_misses_namespace(name, reason):
    sources = ParameterSources.from_arguments(["-p", f"monitor:{name}:=true"])
    with pytest.raises(InputError, match=reason):
        check_parameter_names(sources, [NodeParameterNames("monitor", {"latch"}, set())], lambda: iter(()))


def test_file_section_of_another_namespace_is_unmatched():
    sources = ParameterSources([ParameterSection("monitor", frozenset({"latch"}), "params.yaml")])
    assert find_unmatched_sections(sources, NodeParameterNames("monitor", {"latch"}, set()))
    assert not find_unmatched_sections(sources, NodeParameterNames("monitor", {"latch"}, {"latch"}))


def test_check_returns_parameter_of_stage_that_pipeline_omits():
    sources = ParameterSources.from_arguments(["--ros-args", "-p", "width:=500"])
    nodes = [NodeParameterNames("monitor", {"latch"}, {"width"})]
    assert check_parameter_names(sources, nodes, lambda: iter(PARAMETERS_BY_NODE.items()), True) == {"width"}
