"""`prefdata-train run`: carry out a recipe's commands."""

import contextlib
import gc
import logging
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

from prefdata.commands.report import figures_of
from prefdata.errors import PrefdataError, require
from prefdata.recipes.commands import Command, Trainer, listed
from prefdata.recipes.recipe import Recipe, parsed_assignments
from prefdata.recipes.workflow import Workflow
from prefdata.support.flags import read_recipe
from prefdata.support.notebook import notebook_progress
from prefdata.support.settings import setting
from prefdata.support.terminal import on_sigterm, printable

logger = logging.getLogger(__name__)

# What `compare` writes before any step runs.
RECIPE, AS_WRITTEN, PAIRS = "recipe.toml", ".recipe.as-written", "source-pairs.parquet"
_RECORD, _LOG = "commands.sh", "log.txt"
_COSTLY = ("score", "generate", "judge")  # The others resume, or are quick.


@dataclass(frozen=True)
class RunSettings:
    """Run a recipe from its data to its report; run it again to resume.

    prefdata-train run recipe.toml --out trial
    prefdata-train run recipe.toml --out trial --set fit.epochs=2 --dry-run
    """

    file: str = setting("", "a TOML recipe", metavar="RECIPE", positional=True)
    out: str = setting("", "folder for shards, models and the report (required)", metavar="DIR")
    set: tuple[str, ...] = setting(
        (), "win over the recipe, as in fit.epochs=2; repeatable", metavar="TABLE.KEY=VALUE"
    )
    only: tuple[str, ...] = setting((), "train only this model; repeatable", metavar="NAME")
    sft: bool = setting(True, "start with the recipe's [sft], if it has one")
    launcher: str | None = setting(
        None, "starts `fit`, as in 'torchrun --nproc-per-node 8'", metavar="COMMAND"
    )
    dry_run: bool = setting(False, "print the commands, and run none")

    def __post_init__(self) -> None:
        require(self.file and self.out, "Name a recipe, and a folder with --out.")
        require_local(self.out)


def require_local(out: str) -> None:
    require("://" not in out, f"--out {out} is remote. Name a folder on a disk.")


def require_ours(out: Path) -> None:
    names = {each.name for each in out.iterdir()} if out.is_dir() else set()
    require(
        not out.is_file() and (_RECORD in names or names <= {RECIPE, AS_WRITTEN, PAIRS}),
        f"{out} exists, and is not the folder of a recipe's run. Choose another --out.",
    )


@contextlib.contextmanager
def warning_once() -> Iterator[None]:
    """Many steps read the same data, and each would say the same of it."""
    said, of_data = set[str](), logging.getLogger("prefdata.reasons")

    def is_new(record: logging.LogRecord) -> bool:
        was_said = record.getMessage() in said
        said.add(record.getMessage())
        return not was_said

    of_data.addFilter(is_new)
    try:
        yield
    finally:
        of_data.removeFilter(is_new)


@warning_once()
def run_recipe(settings: RunSettings, trainer: Trainer) -> Callable[[], Any]:
    """Returns what gives the report's figures, or None after a dry run."""
    out, overrides = Path(settings.out), parsed_assignments(settings.set)
    recipe = Recipe(settings.file, read_recipe(settings.file), overrides, trainer)
    models = list(dict.fromkeys(settings.only)) or recipe.models
    commands = Workflow(recipe, out, sft=settings.sft).commands(models)
    lines = [_command_line(command, settings.launcher) for command in commands]
    script = "set -e\n" + "".join(f"{shlex.join(line)}\n" for line in lines)
    if settings.dry_run:
        print(printable(script), end="")
        return lambda: None

    # A step's own process gives a GPU's memory back. On a CPU it would only repeat the imports.
    caller = call if trainer.has_a_gpu() or settings.launcher else call_here
    require_ours(out)
    out.mkdir(parents=True, exist_ok=True)
    (out / _RECORD).write_text(script)
    progress = notebook_progress()
    with (out / _LOG).open("a", encoding="utf-8", buffering=1) as log:
        for number, (command, line) in enumerate(zip(commands, lines, strict=True), 1):
            progress(f"{command.name}, step", number, len(commands))
            place = command.values.get("out") or command.values["html"]
            logger.info("\nStep %d of %d: %s, into %s", number, len(commands), command.name, place)
            print(f"\n$ {shlex.join(line)}", file=log)
            execute = partial(caller, line, None if command.name == "report" else log)
            (_execute_unless_current if command.name in _COSTLY else _execute)(command, execute)
            if command.name == "evalset":
                from prefdata.recipes.fairness import require_a_fair_trial

                require_a_fair_trial(commands)
    return partial(figures_of, commands[-1].settings())


def _command_line(command: Command, launcher: str | None) -> list[str]:
    start = shlex.split(launcher) if launcher and command.name == "fit" else [sys.executable]
    option = "-m" if start == [sys.executable] else "--module"
    return [*start, option, command.package, *command.arguments()]


def _execute_unless_current(command: Command, execute: Callable[[], int]) -> None:
    """Skip a step whose output was made by the same settings, from the same files."""
    out = Path(command.values["out"])
    stamp = out.with_name(f".{out.name}.made-by")
    values = [value for key, value in command.values.items() if key != "out"]
    names = [name for value in values for name in listed(value)]
    files = [_fingerprint(Path(name)) for name in names if isinstance(name, str)]
    wanted = repr([command.arguments(), files])
    if out.exists() and stamp.exists() and stamp.read_text() == wanted:
        logger.info("%s is up to date.", out)
        return
    stamp.unlink(missing_ok=True)
    _execute(command, execute)
    stamp.write_text(wanted)


def _fingerprint(path: Path) -> object:
    from prefdata.support.storage import Location

    if path.is_dir():  # A model, which is too large to hash each time.
        return sorted((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in path.iterdir())
    return path.is_file() and Location.of(path).sha256()


def call(line: list[str], stdout: TextIO | None) -> int:
    """Pass SIGTERM on, so that a run that is preempted saves a checkpoint, and then stop."""
    terminated = []

    def pass_on() -> None:
        terminated.append(True)
        step.terminate()

    with subprocess.Popen(line, stdout=stdout) as step, on_sigterm(pass_on):
        step.wait()
    if terminated:
        raise SystemExit(128 + signal.SIGTERM)
    return step.returncode


def call_here(line: list[str], stdout: TextIO | None) -> int:
    _, _, package, *arguments = line
    gc.collect()  # The last step's model is in a cycle.
    with contextlib.redirect_stdout(stdout or sys.stdout):
        status = int(import_module(f"{package}.cli").main(arguments))
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    return status


def _execute(command: Command, execute: Callable[[], int]) -> None:
    if status := execute():
        raise PrefdataError(
            f"{command.place} failed with status {status}. Mend what it says above, and run the "
            "same command to resume. To train a model with other settings, delete its folder."
        )
