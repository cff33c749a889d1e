"""The callbacks through which long-running work reports progress."""

from collections.abc import Callable

AdvanceCallback = Callable[[], None]  # called once per completed step
ProgressCallback = Callable[[str, int], AdvanceCallback]  # called with a task's name and step count


def ignore_progress(task_name: str, step_count: int) -> AdvanceCallback:
    return lambda: None
