"""A Rich console that no name from a user's file can control."""

from collections.abc import Iterator

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment

from sysuq_ros.core.text import escape_control_characters


class SafeConsole(Console):
    """Prints control characters as escape sequences. Rich removes only a few of them."""

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterator[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=escape_control_characters(segment.text))
