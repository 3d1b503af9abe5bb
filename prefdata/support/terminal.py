"""What both programs show in a terminal: safe text, progress, and failures as one line."""

import contextlib
import errno
import logging
import os
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from prefdata.errors import PrefdataError
from prefdata.support.keywords import in_a_command

# Called with a phase's name, and how many of its tasks are done and exist.
Progress = Callable[[str, int, int], None]

_SECONDS_BEFORE_A_LINE, _SECONDS_BETWEEN_LINES = 5, 15  # A quick job prints none.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BREAKS = re.compile("[\t\n\u2028\u2029]")
_FREE_SPACE = "Free some space, or write to another disk"
_OS_PROBLEMS = {
    errno.ENOSPC: f"the disk is full. {_FREE_SPACE}",
    errno.EDQUOT: f"your disk quota is used up. {_FREE_SPACE}",
    errno.EROFS: "the disk is read-only. Choose a place that can be written",
    errno.EACCES: "permission is denied. Change its permissions, or choose another place",
    errno.EMFILE: "too many files are open. Raise `ulimit -n`",
    errno.ENOMEM: "memory has run out. Use fewer --workers, or a larger machine",
}


def printable(text: str) -> str:
    """Spell out the characters that could steer a terminal, so that data stays text."""
    return _CONTROLS.sub(_spelled_out, text)


def unbroken(text: str) -> str:
    """As `printable`, for a name or a table's cell, which must stay on its line."""
    return _BREAKS.sub(_spelled_out, printable(text))


def _spelled_out(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def for_a_shell(words: Iterable[str]) -> str:
    """As `shlex.join`, but a word such as has:I'm is easier to read in double quotes."""
    return " ".join(
        f'"{word}"' if "'" in word and not re.search(r'["$`!\\]', word) else shlex.quote(word)
        for word in words
    )


def os_problem(error: OSError) -> str:
    """The cause and the remedy, without the system's numbers."""
    cause = os.strerror(error.errno).lower() if error.errno else str(error).rstrip(".")
    otherwise = f"{cause}. Check the paths, permissions and credentials"
    return _OS_PROBLEMS.get(error.errno or 0, otherwise) + "."


def one_line(text: str, width: int) -> str:
    """Any text as one printable line. A long one loses its middle, as paths differ at the end."""
    line, kept = printable(" ".join(text.split())), (width - 3) // 2
    return line if len(line) <= width else f"{line[:kept]}...{line[-kept:]}"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("prefdata", "prefdata_train")):
            stack.callback(logger.setLevel, logger.level)
            stack.callback(
                vars(logger).update, handlers=logger.handlers, propagate=logger.propagate
            )
            logger.handlers, logger.propagate = [_StderrHandler()], False
            logger.setLevel(logging.INFO)
        yield


def run_command(command: Callable[[], object], *, interrupted: str = "Interrupted.") -> int:
    """Run `command` with the log on standard error, and return the exit status."""
    try:
        with _logging_to_stderr(), in_a_command():
            status = command()
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except PrefdataError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except OSError as error:
        quoted = re.search(r"'(/[^']*)'", str(error))  # Arrow names its file only in words.
        place = error.filename or (quoted[1] if quoted else "a file, or the standard output")
        print(printable(f"error: Cannot use {place}: {os_problem(error)}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(interrupted, file=sys.stderr)
        return 130
    return status if isinstance(status, int) else 0


@contextlib.contextmanager
def on_sigterm(handle: Callable[[], object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda *_: handle())
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield


@contextlib.contextmanager
def progress_display() -> Iterator[Progress]:
    """Progress on standard error: bars on a terminal, and plain lines in a log."""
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


def _line_printer() -> Progress:
    due = time.monotonic() + _SECONDS_BEFORE_A_LINE

    def update(phase: str, done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            print(f"{phase}: {done:,} of {total:,} done", file=sys.stderr, flush=True)
            due = time.monotonic() + _SECONDS_BETWEEN_LINES

    return update
