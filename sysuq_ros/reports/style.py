"""Colours, markers and figure layout that all plots share.

Matplotlib takes 50 MB, so it is imported only when the first figure is created, after a long evaluation has finished.
"""

from __future__ import annotations

import io
import warnings
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from matplotlib.backend_bases import RendererBase
    from matplotlib.figure import Figure

WIDTH_INCHES = 10.5
LINE_BLUE = "#0072B2"
LINE_ORANGE = "#D55E00"
BOUND_GREY = "#333333"
LIMIT_LINE_STYLE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}


class SeriesStyle(NamedTuple):
    colour: str
    marker: str


# The Okabe-Ito palette. Each series also has a marker, so that colour is never the only cue.
_BUILTIN_STYLES = {
    "baseline": SeriesStyle("#555555", "s"),
    "naive": SeriesStyle(LINE_ORANGE, "o"),
    "regression": SeriesStyle(LINE_BLUE, "^"),
    "histogram": SeriesStyle("#009E73", "D"),
    "tuned": SeriesStyle("#882255", "*"),
}
_CYCLED_COLOURS = ("#CC79A7", "#E69F00", "#56B4E9", "#332288", "#117733")
_CYCLED_MARKERS = "vPXh<>"


def get_series_style(name: str, index: int) -> SeriesStyle:
    """Return the fixed style of the built-in tracker `name`, or for any other series the style at `index`."""
    cycled_style = SeriesStyle(
        _CYCLED_COLOURS[index % len(_CYCLED_COLOURS)], _CYCLED_MARKERS[index % len(_CYCLED_MARKERS)]
    )
    return _BUILTIN_STYLES.get(name.lower(), cycled_style)


def create_figure(
    column_count: int, height_inches: float, row_count: int = 1, **subplot_options: Any
) -> tuple[Figure, Any]:
    """Return a page-wide figure and its axes, as a 1-D array if `row_count` is 1 and as a 2-D array otherwise."""
    figure = _load_figure_class()(figsize=(WIDTH_INCHES, height_inches))
    axes = figure.subplots(row_count, column_count, squeeze=False, **subplot_options)
    figure.subplots_adjust(
        left=0.08, right=0.985, bottom=0.55 / height_inches, top=1 - 0.35 / height_inches, wspace=0.2
    )
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes if row_count > 1 else axes[0]


def render_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None}, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


@cache
def _load_figure_class() -> type[Figure]:
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    class ReportFigure(Figure):
        """A figure that draws all text literally, and that a notebook displays without pyplot."""

        __qualname__ = "ReportFigure"

        def draw(self, renderer: RendererBase) -> None:
            # A "$" in a user's name is not mathtext. Setting this in rcParams would affect the user's figures too.
            for text in self.findobj(Text):
                text.set_parse_math(False)
            with warnings.catch_warnings():  # the warning would print the character, which may be a control character
                warnings.filterwarnings("ignore", "Glyph .* missing")
                super().draw(renderer)

        def _repr_png_(self) -> bytes:
            return render_png(self)

    return ReportFigure


def __getattr__(name: str) -> type[Figure]:
    """Expose the lazily defined `ReportFigure`, so that a figure can be pickled."""
    if name != "ReportFigure":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _load_figure_class()
