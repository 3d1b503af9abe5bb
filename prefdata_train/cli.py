"""The `prefdata-train` command."""

import argparse
import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

from prefdata.errors import import_extra
from prefdata.recipes.compare import compare
from prefdata.recipes.run import RunSettings, run_recipe
from prefdata.support.flags import add_commands, load, parsed
from prefdata.support.process import stop_hub_telemetry
from prefdata.support.terminal import run_command
from prefdata.support.version import __version__
from prefdata_train.api import TRAINER, fit
from prefdata_train.config import (
    CheckSettings,
    CompareSettings,
    ExportSettings,
    FitSettings,
    require_train_extra,
)
from prefdata_train.inference.settings import GenerateSettings, Loaded, ScoreCommand


def _fit(settings: FitSettings) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed prints as it goes.
        result = fit(**dataclasses.asdict(settings))
    from prefdata_train.engine import Ranks

    if Ranks.join().is_first:
        print(json.dumps(result, indent=1))
    Ranks.leave()


def _export(settings: ExportSettings) -> None:
    require_train_extra()
    from prefdata_train.saving import export

    print(json.dumps(export(settings), indent=1))


def _check(settings: CheckSettings) -> None:
    require_train_extra()
    from prefdata_train.forward.check import check

    check(settings)


def _score(settings: ScoreCommand) -> None:
    settings.require_files()
    import_extra("torch", "train")
    from prefdata_train.inference.score import run

    run(settings)


def _generate(settings: GenerateSettings) -> None:
    settings.require_files()
    import_extra("torch", "train")
    from prefdata_train.inference.generate import generate

    print(json.dumps(generate(settings, settings.evalsets, Loaded()).account, indent=1))


_COMMANDS: dict[str, tuple[type[Any], Callable[[Any], object]]] = {
    "fit": (FitSettings, _fit),
    "export": (ExportSettings, _export),
    "check": (CheckSettings, _check),
    "score": (ScoreCommand, _score),
    "generate": (GenerateSettings, _generate),
    "compare": (CompareSettings, lambda own: compare(own, own.training, TRAINER)),
    "run": (RunSettings, lambda settings: run_recipe(settings, TRAINER)),
}
COMMANDS = {name: settings for name, (settings, _) in _COMMANDS.items()}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="prefdata-train",
        description="Train on the shards that `prefdata prepare` wrote, and evaluate models.\n\n"
        "  prefdata-train fit shards --model MODEL --objective dpo --out run\n"
        "  prefdata-train score run/model sets.parquet --out scores.parquet",
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # From the `deepspeed` launcher.
    add_commands(parser, COMMANDS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parsed(build_parser(), argv)
    stop_hub_telemetry()
    settings, run = _COMMANDS[arguments.command]
    return run_command(
        lambda: run(load(settings, arguments)),
        interrupted="Interrupted. Run the same command again to resume.",
    )
