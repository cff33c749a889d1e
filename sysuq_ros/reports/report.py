"""The base class of all reports, and the rendering of self-contained HTML pages."""

from __future__ import annotations

import base64
import html
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, get_type_hints

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from pydantic import TypeAdapter

from sysuq_ros.core.errors import InputError, format_options_as_flags, suggest_choice
from sysuq_ros.core.files import protect_inputs, stage_output
from sysuq_ros.core.serialization import write_csv, write_versioned_json
from sysuq_ros.metrics.confidence_intervals import Verdict
from sysuq_ros.reports.flat_metrics import METRIC_SECTIONS, flatten_metrics
from sysuq_ros.reports.formatting import (
    format_hourly_rate,
    format_interval,
    format_metric,
    format_number,
    format_percent,
    format_range,
)
from sysuq_ros.reports.notes import merge_repeated_notes
from sysuq_ros.reports.paths import PathShortener
from sysuq_ros.reports.style import render_png
from sysuq_ros.reports.tables import Columns

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Builder = TypeVar("Builder")

# The keys of results.json that can hold a path. The others are large, and need not be searched.
PATH_KEYS = ("settings", "recordings", "overview", "doubts", "cautions", "untracked", "old", "new", "robustness")
TEMPLATE_FILTERS: dict[str, Callable[..., object]] = {
    "as_flags": format_options_as_flags,
    "hourly_rate": format_hourly_rate,
    "interval": format_interval,
    "merge_notes": merge_repeated_notes,
    "metric": format_metric,
    "number": format_number,
    "percent": format_percent,
    "span": format_range,
    "thousands": "{:,}".format,
}


class Report(ABC):
    """Results that provide tables, figures and an HTML page, which a notebook displays and `save` writes."""

    writes_directory: ClassVar = True  # False if the output is a single file

    @abstractmethod
    def get_table_builders(self) -> Mapping[str, Callable[[], Columns]]:
        """Return the function that builds each table, by the table's name."""

    @abstractmethod
    def get_figure_builders(self) -> Mapping[str, Callable[[], Figure]]:
        """Return the function that plots each figure, by the figure's name."""

    @abstractmethod
    def render_html(self) -> str:
        """Return the report as one self-contained HTML page."""

    @abstractmethod
    def write(self, path: Path, /) -> None:
        """Write the output to the staging path `path`. Unlike `save`, this protects no existing file."""

    @abstractmethod
    def print_summary(self) -> None:
        """Print the command's terminal output."""

    def collect_warnings(self) -> list[str]:
        """Return the exclusions and assumptions that `print_summary` does not mention."""
        return []

    def get_input_files(self) -> list[Path]:
        """Return the files that `save` must never overwrite."""
        return []

    def get_exit_verdict(self) -> Verdict | None:
        """Return the verdict that sets the command's exit status, or None if no verdict does."""
        return None

    def remove_stale_files(self, path: Path) -> None:  # noqa: B027  # most reports always write the same files
        """Remove from the saved output at `path` the files of an earlier run that this one has not replaced."""

    @property
    def metrics(self) -> dict[str, float]:
        """Every measured number by its path in results.json, as in `detector.recall`. Unknown ones are omitted."""
        field_types = get_type_hints(type(self), include_extras=True)
        return flatten_metrics(
            {
                name: TypeAdapter(field_types[name]).dump_python(getattr(self, name), mode="json")
                for name in METRIC_SECTIONS
                if name in field_types
            }
        )

    def table(self, name: str) -> Columns:
        """Return the table `name` as columns for pandas.DataFrame. Printing the report lists the names."""
        return _get_builder(self.get_table_builders(), name, "table")()

    def figure(self, name: str) -> Figure:
        """Return the Matplotlib figure `name`. Printing the report lists the names."""
        return _get_builder(self.get_figure_builders(), name, "figure")()

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write the command's output to `path`. Existing output is replaced only if `overwrite` is true."""
        with (
            protect_inputs(self.get_input_files()),
            stage_output(Path(path), overwrite=overwrite, is_directory=self.writes_directory) as staging_path,
        ):
            self.write(staging_path)
        self.remove_stale_files(Path(path))

    def render_figure_urls(self) -> dict[str, str]:
        """Return every figure as a PNG data URL, by the figure's name."""
        return {name: encode_data_url(render_png(plot())) for name, plot in self.get_figure_builders().items()}

    @property
    def path_shortener(self) -> PathShortener:
        """Removes the absolute paths from every file that the report writes."""
        return PathShortener(getattr(self, "settings", None))

    def write_json(
        self,
        output_directory: Path,
        result_type: type[Any],
        kind: str = "results",
        keys: Iterable[str] | None = None,
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the fields of the dataclass `result_type`, or only its `keys`, and then `extra` to results.json.

        `extra` may hold iterators of rows, which are streamed. The file is then large, and not indented.
        """
        content = TypeAdapter(result_type).dump_python(self, mode="json", include=None if keys is None else set(keys))
        content |= {key: self.path_shortener.shorten(content[key]) for key in PATH_KEYS if key in content}
        write_versioned_json(
            output_directory / "results.json", kind, {**content, **(extra or {})}, None if extra else 1
        )

    def write_tables(self, output_directory: Path, names: Iterable[str]) -> None:
        for name in names:
            write_csv(output_directory / f"{name}.csv", self.table(name))

    def write_html(self, output_directory: Path) -> None:
        (output_directory / "report.html").write_text(self.render_html(), encoding="utf-8", errors="replace")

    def __repr__(self) -> str:
        table_names, figure_names = list(self.get_table_builders()), list(self.get_figure_builders())
        return f"<{type(self).__name__} with the tables {table_names} and the figures {figure_names}>"

    def _repr_html_(self) -> str:
        """Return the page inside an iframe, so that its style sheet does not affect the notebook."""
        escaped_page = html.escape(self.render_html())
        return f'<iframe sandbox srcdoc="{escaped_page}" style="width: 100%; height: 80vh; border: 0"></iframe>'


def _get_builder(builders: Mapping[str, Builder], name: str, item_type: str) -> Builder:
    if name not in builders:
        raise InputError(f"these results have no {item_type} '{name}': {suggest_choice(name, builders)}")
    return builders[name]


def render_template(package: str, template_name: str, path_shortener: PathShortener, /, **values: Any) -> str:
    """Render a template from the templates/ directory of `package`. It may extend or include those of this package."""
    loader = ChoiceLoader([PackageLoader(package), PackageLoader(__package__)])

    def finalize(value: Any) -> Any:
        return value if isinstance(value, str) and value.startswith("data:") else path_shortener.shorten(value)

    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, finalize=finalize
    )
    environment.filters.update(TEMPLATE_FILTERS)
    return environment.get_template(template_name).render(values)


def encode_data_url(data: bytes, image_format: str = "png") -> str:
    """Return a data URL for an image file's `data`. Pages embed every image, so that they open offline."""
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"
