"""What both command-line programs share: safe printing, and failures as one line."""

import logging
import os
import re
import sys
from collections.abc import Callable

from prefdata.errors import PrefdataError

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that could steer a terminal, so that data stays text."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def run_command(command: Callable[[], object], *, interrupted: str = "Interrupted.") -> int:
    """Run `command` with the log on standard error, and return the exit status."""
    for package in ("prefdata", "prefdata_train"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_StderrHandler()], False
        logger.setLevel(logging.INFO)
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (PrefdataError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(interrupted, file=sys.stderr)
        return 130
    return 0
