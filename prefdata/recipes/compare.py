"""`prefdata-train compare`: write the recipe of a fair trial, say what it costs, and run it."""

import os
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefdata.commands.selecting import SelectSettings
from prefdata.errors import require
from prefdata.llm.server import Server
from prefdata.recipes.commands import Trainer
from prefdata.recipes.run import (
    AS_WRITTEN,
    PAIRS,
    RECIPE,
    RunSettings,
    require_local,
    require_ours,
    run_recipe,
    warning_once,
)
from prefdata.steps.settings import TokenizeAndLimitSettings
from prefdata.support.settings import included, like, setting

_OF_A_POLICY = "judging a policy"


@dataclass(frozen=True)
class TrialSettings:
    """The trainer adds the settings of `fit`."""

    out: str = setting("", "folder for the recipe, the models and the report", metavar="DIR")
    seeds: int = setting(3, "runs of each model")
    eval_fraction: float | None = setting(
        None, "share of prompts held out (default: 0.2, or less where that is over 5,000 pairs)"
    )
    set: tuple[str, ...] = setting(
        (), "any other key of the recipe; repeatable", metavar="TABLE.KEY=VALUE"
    )
    launcher: str | None = like(RunSettings, "launcher")
    dry_run: bool = setting(False, "write the recipe and print its commands, and run none")

    reward_model: str | None = setting(
        None, "measures the quality of a policy's replies", metavar="NAME", group=_OF_A_POLICY
    )
    judge: str | None = setting(
        None, "or the language model at --base-url does", metavar="NAME", group=_OF_A_POLICY
    )
    base_url: str = like(Server, "base_url", group=_OF_A_POLICY)
    api_key_env: str | None = like(Server, "api_key_env", group=_OF_A_POLICY)
    max_new_tokens: int | None = setting(None, "in a reply (default: 1024)", group=_OF_A_POLICY)

    selection: SelectSettings = included(group="selecting pairs")
    tokenize: TokenizeAndLimitSettings = included(group="tokenizing")

    def __post_init__(self) -> None:
        require(self.selection.reading.inputs, "Name the pairs: a file, a folder or a data set.")
        require(self.out, "Name a folder with --out.")
        require_local(self.out)
        require(1 <= self.seeds <= 100, f"--seeds must be 1 to 100, not {self.seeds}.")
        require(
            self.eval_fraction != 0, "A comparison needs held-out pairs. Raise --eval-fraction."
        )
        require(
            bool(self.judge) == bool(self.base_url) and (self.judge or not self.api_key_env),
            "For a judge, pass both --judge NAME and --base-url URL.",
        )


@warning_once()
def compare(settings: TrialSettings, training: Any, trainer: Trainer) -> Callable[[], Any]:
    """`training` has the settings of `fit`. Returns what gives the report."""
    from prefdata.recipes.trial import Trial

    out = Path(settings.out)
    require_ours(out)
    trial = Trial(settings, training, trainer)
    _write_unless_edited(out / RECIPE, trial.text())
    trial.announce(out / RECIPE)
    how = RunSettings(
        str(out / RECIPE), str(out), launcher=settings.launcher, dry_run=settings.dry_run
    )
    return run_recipe(how, trainer)


def inputs_for(pairs: Any, out: str | None) -> list[str]:
    """A recipe names files, so pairs that are in none are saved beside it."""
    given = pairs if isinstance(pairs, list | tuple) else [pairs]
    if all(isinstance(each, str | os.PathLike) for each in given):
        return list(map(os.fspath, given))
    from prefdata.pipeline import ordinary_pairs

    require(out, "Name a folder with --out.")
    require_local(str(out))
    require_ours(folder := Path(str(out)))
    ordinary_pairs(pairs, "compare").write(folder / PAIRS, overwrite=True)
    return [str(folder / PAIRS)]


def _write_unless_edited(file: Path, text: str) -> None:
    copy = file.with_name(AS_WRITTEN)
    ours, there = (each.read_bytes() if each.exists() else None for each in (copy, file))
    if there in (None, ours, text.encode()):
        require(
            not (there and any(file.parent.glob("*/shards")))
            or tomllib.loads(there.decode()).get("prepare") == tomllib.loads(text)["prepare"],
            f"{file.parent} holds a trial on other pairs. Choose another --out, or delete that.",
        )
        file.parent.mkdir(parents=True, exist_ok=True)
        for each in (file, copy):
            each.write_bytes(text.encode())
        return
    require(
        ours == text.encode(),
        f"{file} has your edits, and these settings would replace it. Put them in it, and use "
        f"`prefdata-train run {file} --out {file.parent}`; or choose another --out.",
    )
