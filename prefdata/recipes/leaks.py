"""Refuse to test a model on questions that it is trained on."""

from collections.abc import Sequence

from prefdata.audit.leaks import questions_of_set, trained_among
from prefdata.errors import require
from prefdata.formats.sets import header_of
from prefdata.formats.shards import open_shards
from prefdata.recipes.commands import Command, listed


def require_unseen_sets(commands: Sequence[Command]) -> None:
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
