import ast
import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from pydantic import BaseModel
from support import models
from support.manual import REPOSITORY_ROOT

import sysuq_ros
from sysuq_ros.inference.settings import RUNWAY_CALIBRATION, RUNWAY_MODEL


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Change to a directory with the files that the documented examples name."""
    monkeypatch.chdir(tmp_path)
    Path("bags").symlink_to(REPOSITORY_ROOT / "bags")
    Path("detector.onnx").symlink_to(RUNWAY_MODEL)
    Path("detector_calibration.json").symlink_to(RUNWAY_CALIBRATION)
    models.save_constant_model("classifier.onnx", {"logits": [[1, 2, 3]]}, layout="classifier")


@pytest.mark.parametrize("name", sysuq_ros.__all__)
def test_docstring_example_runs(name, example_directory):
    namespace = {"np": np} | {export: getattr(sysuq_ros, export) for export in sysuq_ros.__all__}
    example = doctest.DocTestParser().get_doctest(namespace[name].__doc__, namespace, name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("name", sorted(set(sysuq_ros.__all__) - {"InputError"}))
def test_docstring_describes_every_parameter(name):
    export = getattr(sysuq_ros, name)
    if inspect.isclass(export) and issubclass(export, BaseModel):
        assert all(field.description for field in export.model_fields.values())
    else:
        described = re.findall(r"^    \**(\w+): ", inspect.getdoc(export), re.MULTILINE)
        assert described == list(inspect.signature(getattr(export, "from_arrays", export)).parameters)


def test_python_page_examples_run(example_directory):
    page = (REPOSITORY_ROOT / "docs/reference/python.md").read_text()
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, namespace)
    assert Path("results/report.html").exists()


def test_type_checking_imports_match_runtime_exports():
    """`make lint` runs mypy on typed_usage.py, which shows that these imports give the real signatures."""
    module = ast.parse(inspect.getsource(sysuq_ros))
    (block,) = (node for node in module.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING")
    imported = {}
    exec(compile(ast.Module(block.body, type_ignores=[]), "TYPE_CHECKING", "exec"), {}, imported)
    assert imported == {name: getattr(sysuq_ros, name) for name in sysuq_ros.__all__}
