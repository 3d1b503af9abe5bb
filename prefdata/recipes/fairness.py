"""Refuse an unfair trial: test questions that are trained on, or a control of another size."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from prefdata.audit.leaks import questions_of_set, trained_among
from prefdata.errors import require
from prefdata.formats.sets import header_of
from prefdata.formats.shards import open_shards
from prefdata.recipes.commands import Command, listed
from prefdata.reports.settings import CONTROL


def require_like_controls(pairs: Mapping[str, int]) -> None:
    for model, count in pairs.items():
        require(
            (other := pairs.get(model + CONTROL, count)) == count,
            f"{model} has {count:,} pairs and {model}{CONTROL} has {other:,}, so it is no control. "
            f"In the recipe, give it `prepare.train_size = {count}`, or remove it.",
        )


def require_a_fair_trial(commands: Sequence[Command]) -> None:
    """Once the shards and the sets are made."""
    folders = (Path(each.values["out"]) for each in commands if each.name == "prepare")
    splits = {each.parent.name: open_shards(each).manifest["splits"] for each in folders}
    require_like_controls({model: own["train"]["pairs"] for model, own in splits.items()})
    _require_unseen_sets(commands)


def _require_unseen_sets(commands: Sequence[Command]) -> None:
    paths = {path for command in commands for path in listed(command.values.get("evalsets", []))}
    tested = {path: questions_of_set(path) for path in sorted(paths) if header_of(path)}
    for fit in (command for command in commands if command.name == "fit"):
        shards = open_shards(fit.values["shards"])
        for path, questions in tested.items():
            seen = trained_among(questions, shards, fit.objective.split)
            require(
                not seen,
                f"{seen:,} of the {len(questions):,} questions in {path} are trained on in "
                f"{fit.values['shards']}. Name their source as `exclude_prompts` under [prepare], "
                "give every model the same `seed` and `eval_fraction`, and choose another --out.",
            )
