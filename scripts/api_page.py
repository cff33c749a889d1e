"""Print docs/reference/api.md, generated from the docstrings of the exports and from the option descriptions."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from textwrap import dedent, fill
from typing import Any

from pydantic import BaseModel

import sysuq_ros
from sysuq_ros.api.options import DatasetOptions, ReaderOptions
from sysuq_ros.core.option_help import OPTION_HELP

HEADER = """# Python API

Import each of these names from `sysuq_ros`. The examples run in a clone, with the sample model as `detector.onnx`.
[From Python](python.md) shows how they work together. `make docs` generates this page from the docstrings."""
SECTION_HEADING = re.compile(r"^(Args|Returns|Raises|Example):\n", re.MULTILINE)
ARGUMENT_NAME = re.compile(r"^(\**\w+): ", re.MULTILINE)
MAX_SIGNATURE_WIDTH = 120


def format_signature(name: str, function: Callable[..., Any]) -> str:
    """Return the signature without annotations. A default that is a function is written as its name."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return name + re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))


def format_docstring(docstring: str) -> Iterator[str]:
    """Yield the Markdown blocks for a Google-style docstring."""
    summary, *parts = SECTION_HEADING.split(docstring)
    yield summary.strip()
    for heading, body in zip(parts[::2], parts[1::2], strict=True):
        text = dedent(body).strip()
        if heading == "Example":
            yield f"```pycon\n{text}\n```"
        elif heading == "Args":
            yield ARGUMENT_NAME.sub(r"- `\1`: ", text)
        else:
            yield f"**{heading}:** {text}"


def format_table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def format_fields(model: type[BaseModel]) -> str:
    rows = (
        [f"`{name}`", f"`{field.default!r}`", field.description or ""] for name, field in model.model_fields.items()
    )
    return format_table(["Setting", "Default", "Meaning"], rows)


def format_methods(export: type) -> str:
    """Return a list of the public methods that have a docstring."""
    lines = []
    for name in vars(export):
        member = getattr(export, name, None)
        if (name == "__call__" or not name.startswith("_")) and inspect.isroutine(member) and member.__doc__:
            lines.append(f"- `{format_signature(name, member)}`: {' '.join(member.__doc__.split())}")
    return "\n".join(lines)


def format_export(name: str) -> Iterator[str]:
    """Yield the Markdown blocks of the section on the export `name`."""
    export = getattr(sysuq_ros, name)
    is_settings_model = inspect.isclass(export) and issubclass(export, BaseModel)
    yield f"## {name}"
    if not is_settings_model and export is not sysuq_ros.InputError:
        constructor = (f"{name}.from_arrays", export.from_arrays) if export is sysuq_ros.Recording else (name, export)
        signature = fill(format_signature(*constructor), MAX_SIGNATURE_WIDTH, subsequent_indent="    ")
        yield f"```python\n{signature}\n```"
    yield from format_docstring(inspect.getdoc(export) or "")
    if is_settings_model:
        yield format_fields(export)
    if inspect.isclass(export):
        yield format_methods(export)


def format_options(heading: str, introduction: str, names: Iterable[str]) -> list[str]:
    rows = ([f"`{name}`", OPTION_HELP.get(name, f"Keys of the study file's `{name}` section.")] for name in names)
    return [f"## {heading}", introduction, format_table(["Option", "Meaning"], rows)]


def render_page() -> str:
    reader_options = ReaderOptions.__annotations__
    blocks = [
        HEADER,
        ", ".join(f"[{name}](#{name.lower()})" for name in sysuq_ros.__all__),
        *(block for name in sysuq_ros.__all__ for block in format_export(name)),
        *format_options(
            "Reader options", "Keywords of `read`, `evaluate`, `compare`, `tune` and `calibrate`.", reader_options
        ),
        *format_options(
            "Dataset options",
            "Keywords of `evaluate`, `compare`, `tune` and `calibrate`.",
            (name for name in DatasetOptions.__annotations__ if name not in reader_options),
        ),
    ]
    return "\n\n".join(filter(None, blocks))


if __name__ == "__main__":
    print(render_page())
