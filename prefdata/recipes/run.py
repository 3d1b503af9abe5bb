"""`prefdata-train run`: carry out a recipe's commands, each in a process of its own."""

import logging
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from prefdata.errors import PrefdataError, require
from prefdata.recipes.commands import Command, Trainer, listed
from prefdata.recipes.recipe import Recipe
from prefdata.recipes.workflow import Workflow
from prefdata.support.notebook import notebook_progress
from prefdata.support.settings import setting
from prefdata.support.terminal import on_sigterm, printable

logger = logging.getLogger(__name__)

_RECORD = "commands.sh"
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
        require("://" not in self.out, f"--out {self.out} is remote. Name a folder on a disk.")


def run_recipe(settings: RunSettings, trainer: Trainer) -> Command | None:
    """Returns the last step, which made the report."""
    out = Path(settings.out)
    recipe = Recipe(settings.file, settings.set, trainer)
    models = list(dict.fromkeys(settings.only)) or recipe.models
    commands = Workflow(recipe, out, sft=settings.sft).commands(models)
    lines = [_command_line(command, settings.launcher) for command in commands]
    script = "set -e\n" + "".join(f"{shlex.join(line)}\n" for line in lines)
    if settings.dry_run:
        print(printable(script), end="")
        return None

    trainer.require_installed()
    require(
        not out.exists() or (out / _RECORD).is_file() or (out.is_dir() and not any(out.iterdir())),
        f"{out} exists, and is not the folder of a recipe's run. Choose another --out.",
    )
    out.mkdir(parents=True, exist_ok=True)
    (out / _RECORD).write_text(script)
    progress = notebook_progress()
    for number, (command, line) in enumerate(zip(commands, lines, strict=True), 1):
        progress(f"{command.name}, step", number, len(commands))
        logger.info("\nStep %d of %d: %s", number, len(commands), shlex.join(line))
        if command.name in _COSTLY:
            _execute_unless_current(command, line)
        else:
            _execute(command, line)
        if command.name == "evalset":
            from prefdata.recipes.leaks import require_unseen_sets

            require_unseen_sets(commands)
    return commands[-1]


def _command_line(command: Command, launcher: str | None) -> list[str]:
    start = shlex.split(launcher) if launcher and command.name == "fit" else [sys.executable]
    option = "-m" if start == [sys.executable] else "--module"
    return [*start, option, command.package, *command.arguments()]


def _execute_unless_current(command: Command, line: list[str]) -> None:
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
    _execute(command, line)
    stamp.write_text(wanted)


def _fingerprint(path: Path) -> object:
    from prefdata.support.storage import Location

    if path.is_dir():  # A model, which is too large to hash each time.
        return sorted((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in path.iterdir())
    return path.is_file() and Location.of(path).sha256()


def call(line: list[str], stdout: int | None) -> int:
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


def _execute(command: Command, line: list[str]) -> None:
    """Each step is a process, so that none holds on to a GPU's memory."""
    if status := call(line, stdout=None if command.name == "report" else 2):
        raise PrefdataError(
            f"{command.place} failed with status {status}. Mend what it says above, and run the "
            "same command to resume. To train a model with other settings, delete its folder."
        )
