"""The `prefdata` command. Each subcommand is a module that imports heavy libraries on use."""

import argparse
import functools
import os
import sys
from collections.abc import Sequence

from prefdata import __version__
from prefdata.commands import evalset, export, inspect, judge, prepare, report, show, verify
from prefdata.process import ONE_THREAD, import_arrow_without_pandas
from prefdata.terminal import run_command

COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (inspect, prepare, show, verify, export, evalset, judge, report)
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="prefdata",
        description="Remove length bias from preference data, and pack it for training.",
    )
    parser.add_argument("--version", action="version", version=f"prefdata {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        # A prefix that names a flag today could name two tomorrow.
        about = module.__doc__
        command = commands.add_parser(name, allow_abbrev=False, help=about, description=about)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if "polars" not in sys.modules:
        os.environ.update(ONE_THREAD | os.environ)
        import_arrow_without_pandas()
    command = COMMANDS[arguments.command]
    interrupted = getattr(command, "INTERRUPTED", "Interrupted.")
    return run_command(functools.partial(command.run, arguments), interrupted=interrupted)
