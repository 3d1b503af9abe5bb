"""Progress on standard error: bars on a terminal, and plain lines in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_SECONDS_BETWEEN_LINES = 15


@contextlib.contextmanager
def progress_display() -> Iterator[Callable[[str, int, int], None]]:
    if not sys.stderr.isatty():
        yield _line_printer()
        return
    from rich import progress
    from rich.console import Console

    columns = (*progress.Progress.get_default_columns()[:2], progress.MofNCompleteColumn())
    bars = progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=Console(stderr=True), transient=True
    )
    tasks: dict[str, progress.TaskID] = {}

    def update(phase: str, done: int, total: int) -> None:
        if phase not in tasks:
            tasks[phase] = bars.add_task(phase)
        bars.update(tasks[phase], completed=done, total=total)

    with bars:
        yield update


def _line_printer() -> Callable[[str, int, int], None]:
    last_printed: dict[str, float] = {}

    def update(phase: str, done: int, total: int) -> None:
        now = time.monotonic()
        if phase not in last_printed or now - last_printed[phase] >= _SECONDS_BETWEEN_LINES:
            print(f"{phase}: {done} of {total} tasks done", file=sys.stderr, flush=True)
            last_printed[phase] = now

    return update
