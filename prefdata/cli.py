"""The `prefdata` command. Each subcommand is a module that imports heavy libraries on use."""

import argparse
import signal
import sys
from collections.abc import Sequence

from prefdata.commands import evalset, export, inspect, judge, prepare, report, show, verify
from prefdata.support.flags import add_commands, load, parsed
from prefdata.support.process import stop_hub_telemetry, take_process
from prefdata.support.terminal import on_sigterm, run_command
from prefdata.support.version import __version__

_MODULES = {
    module.__name__.rpartition(".")[2]: module
    for module in (inspect, prepare, show, verify, export, evalset, judge, report)
}
COMMANDS = {name: module.Settings for name, module in _MODULES.items()}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="prefdata",
        description="Remove length bias from preference data, and pack it for training.\n\n"
        "  prefdata inspect pairs.jsonl\n"
        "  prefdata prepare pairs.jsonl --tokenizer MODEL --poet --out shards",
    )
    parser.add_argument("--version", action="version", version=f"prefdata {__version__}")
    add_commands(parser, COMMANDS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parsed(build_parser(), argv)
    stop_hub_telemetry()
    if not sys.modules.keys() & {"polars", "torch"}:  # The process is this command's own.
        take_process()
    command = _MODULES[arguments.command]
    with on_sigterm(lambda: sys.exit(128 + signal.SIGTERM)):  # So that unfinished files go.
        return run_command(
            lambda: command.run(load(command.Settings, arguments)),
            interrupted=getattr(command, "INTERRUPTED", "Interrupted."),
        )
