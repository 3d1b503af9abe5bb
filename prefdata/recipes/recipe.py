"""A recipe's tables, with what `--set` says over them."""

import json
import logging
import re
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any

from prefdata.errors import require, require_choice, suggestion
from prefdata.recipes.commands import Trainer
from prefdata.reports.settings import START
from prefdata.support.arguments import plain
from prefdata.support.flags import RECIPE_TABLES, table_of
from prefdata.support.settings import settings_of

Table = dict[str, Any]

logger = logging.getLogger(__name__)

_OF_A_MODEL = ("prepare", "fit", "score", "generate", "judge")
# With others than the rest, a model could train on their held-out prompts, or be tested unfairly.
_SHARED_BY_ALL = (
    *("seed", "eval_fraction", "map", "column", "layout", "encoding", "word_counter"),
    *("near_duplicates", "near_similarity"),
)
_SET_BY_RUN = {"out", "shards", "generations", "name", "dry_run"}
_ALSO_SET_BY_RUN = {"score": "model", "generate": "model", "sft": "objective", "reward": "evalsets"}
_COMMAND_OF = {"sft": "fit", "reward": "score"}


class Recipe:
    def __init__(self, path: str, written: Table, overrides: Table, trainer: Trainer) -> None:
        self.path, self.trainer = path, trainer
        self._written, self._overrides = written, overrides
        require(
            isinstance(self._written.get("models", {}), dict),
            f"{path}: write each model as a table, such as [models.baseline].",
        )
        self.models = list(self._written.get("models") or ["model"])
        self._check(path, self._written)
        self._check("--set", self._overrides)
        self._warn_of_overruled_models()

    def has(self, name: str) -> bool:
        return name in self._written or name in self._overrides

    def table(self, name: str, model: str | None = None) -> Table:
        """The shared keys, under those of a model."""
        layers = [
            table_of(part, name, self.path)
            for document in (self._written, self._overrides)
            for part in (document, _models(document).get(model, {}))
        ]
        return {key: value for layer in layers for key, value in layer.items()}

    def _check(self, place: str, document: Table) -> None:
        shared = {key: value for key, value in document.items() if key != "models"}
        _check_tables(place, shared, RECIPE_TABLES, self.trainer)
        for model, tables in _models(document).items():
            require_choice("model", model, self.models)
            require(
                re.fullmatch(r"\w[\w+-]*", model) and model not in (START, "reference"),
                f"{place}: {model!r} cannot name a model's folder. Choose another name.",
            )
            require(isinstance(tables, dict), f"{place}: write the model as [models.{model}].")
            _check_tables(f"{place}, [models.{model}]", tables, _OF_A_MODEL, self.trainer)
            for key in _SHARED_BY_ALL:
                require(
                    key not in table_of(tables, "prepare", place),
                    f"{place}: with its own `{key}`, {model} would not share the others' held-out "
                    "pairs. Set it under [prepare], for all models.",
                )

    def _warn_of_overruled_models(self) -> None:
        for name in _OF_A_MODEL:
            for key in table_of(self._overrides, name, "--set"):
                own = _models(self._written).items()
                if models := [m for m, tables in own if key in table_of(tables, name, self.path)]:
                    logger.warning("--set %s.%s replaces that of %s", name, key, ", ".join(models))


def _models(document: Table) -> dict[Any, Table]:
    return dict(document.get("models", {}))


def _check_tables(place: str, document: Table, known: Sequence[str], trainer: Trainer) -> None:
    for name in document:
        require(name in known, f"{place}: {name!r} is no table here. {suggestion(name, known)}")
        keys = settings_of(trainer.settings_for(_COMMAND_OF.get(name, name)))
        for key in table_of(document, name, place):
            require(key in keys, f"{place}: [{name}] has no key {key!r}. {suggestion(key, keys)}")
            require(
                key not in _SET_BY_RUN and key != _ALSO_SET_BY_RUN.get(name),
                f"{place}: `run` sets {name}'s `{key}` itself. Leave it out.",
            )


def parsed_assignments(assignments: Sequence[str]) -> Table:
    """The assignments, in a recipe's shape."""
    document: Table = {}
    for assignment in assignments:
        path, has_value, text = assignment.partition("=")
        *tables, key = path.strip().split(".")
        require(
            has_value and len(tables) == (3 if tables[:1] == ["models"] else 1),
            f"Write --set {assignment} as TABLE.KEY=VALUE, or models.NAME.TABLE.KEY=VALUE.",
        )
        table = document
        for name in tables:
            table = table.setdefault(name, {})
        require(key not in table, f'{path} is set twice. For a list, write \'{path}=["a", "b"]\'.')
        try:
            table[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:  # A shell has taken the quotes off a string.
            table[key] = text
    return document


def as_toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json.dumps(k)} = {as_toml(v)}" for k, v in value.items()) + "}"
    require(value is not None, "A recipe has no None. Leave that key out of `set`.")
    return json.dumps(value, ensure_ascii=False, default=plain)
