"""From a recipe's tables to the commands that lead from its data to its report."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from prefdata.errors import require, require_choice, suggestion
from prefdata.settings import RECIPE_TABLES, table_of
from prefdata_train.config import LOSS_PARAMETERS, OBJECTIVE_NAMES
from prefdata_train.recipes.commands import Command

Table = dict[str, Any]

START = "start"  # The name of the model that the others start from.
_OF_A_MODEL = ("prepare", "fit", "score", "generate", "judge")
_OF_A_LOSS = (*LOSS_PARAMETERS, "rc_scoring")
_REWARD_OBJECTIVES = ("reward", "odin")
# With other values, one model would train on pairs that the others are tested on.
_DECIDE_THE_SPLIT = ("seed", "eval_fraction", "map")
_PLACED_BY_THE_PLAN = ("out", "shards", "generations", "name")


class Plan:
    """`overrides` has the recipe's shape, and wins over it."""

    def __init__(self, path: str, recipe: Table, overrides: Table, out: Path) -> None:
        self._path, self._recipe, self._overrides, self._out = path, recipe, overrides, out
        self.models = list(recipe.get("models") or ["model"])
        require(
            isinstance(recipe.get("models", {}), dict),
            f"{path}: write each model as a table, such as [models.baseline].",
        )
        for place, document in ((path, recipe), ("--set", overrides)):
            self._check_shape(place, document)
        self._sets = str(out / "sets.parquet")

    def commands(self, models: Sequence[str], *, sft: bool) -> list[Command]:
        """The steps for these models, all checked before any is run."""
        for model in models:
            require_choice("model", model, self.models)
        tunes_first = sft and self._has("sft")
        start = str(self._out / START / "run/model") if tunes_first else None
        commands = [self._prepare(model) for model in [START] * tunes_first + [*models]]
        held_out = {"kind": "all", "inputs": [commands[0].values["out"]]}
        commands.append(self._command("evalset", None, held_out, out=self._sets, overwrite=True))
        if tunes_first:
            commands.append(self._sft())

        fits = {model: self._fit(model, start) for model in models}
        policies = [m for m, fit in fits.items() if _objective(fit) not in _REWARD_OBJECTIVES]
        starts = {fits[model].values["model"] for model in policies}
        baseline = [self._generate(START, next(iter(starts)))] if len(starts) == 1 else []
        commands += baseline
        files = []
        for model, fit in fits.items():
            steps = list(
                self._evaluation(model, fit, model in policies, has_baseline=bool(baseline))
            )
            commands += [fit, *steps]
            files += [f"{model}={step.values['out']}" for step in (*steps, fit)]
        files += [f"{START}={step.values['out']}" for step in baseline]
        more = self._table("report", None).get("files", [])
        files += more if isinstance(more, list) else [more]
        page = {"html": str(self._out / "report.html")}
        return [*commands, self._command("report", None, page, files=files, overwrite=True)]

    def _prepare(self, model: str) -> Command:
        start = self._table("fit", model).get("model")
        require(start, f"{self._path} names no starting model. Set `model` under [fit].")
        require(
            self._table("prepare", model).get("inputs"),
            f"{self._path} names no data. Set `inputs` under [prepare].",
        )
        shards = str(self._out / model / "shards")
        return self._command("prepare", model, {"tokenizer": start}, out=shards)

    def _sft(self) -> Command:
        require(
            self._table("prepare", None).get("sft_fraction"),
            f"{self._path}: [sft] has no pairs to train on. Set `sft_fraction` under [prepare].",
        )
        values: Table = {}
        for document in (self._recipe, self._overrides):
            shared = table_of(document, "fit", self._path)
            values |= {key: value for key, value in shared.items() if key not in _OF_A_LOSS}
            values |= table_of(document, "sft", self._path)
        values |= self._folders(START)
        return Command("fit", values | {"objective": "sft"}, f"{self._path}, [sft]")

    def _fit(self, model: str, start: str | None) -> Command:
        own = self._tables(self._recipe, "fit", model)[1]
        require(
            not (start and "model" in own),
            f"{self._path}: {model} names a starting model of its own, but starts from [sft]'s. "
            "Give it a recipe of its own.",
        )
        defaults = {"reference_cache": str(self._out / "reference")}
        fixed = self._folders(model) | ({"model": start} if start else {})
        fit = self._command("fit", model, defaults, **fixed)
        require_choice(f"objective of {model}", _objective(fit), OBJECTIVE_NAMES)
        return fit

    def _folders(self, model: str) -> Table:
        return {"shards": str(self._out / model / "shards"), "out": str(self._out / model / "run")}

    def _evaluation(
        self, model: str, fit: Command, is_policy: bool, *, has_baseline: bool
    ) -> Iterator[Command]:
        trained, folder = f"{fit.values['out']}/model", self._out / model
        defaults = self._as_prepared(model) | (
            {"reference": fit.values["model"]} if is_policy else {}
        )
        scores = str(folder / "scores.parquet")
        yield self._command("score", model, defaults, **self._naming(model, trained, scores))
        if not is_policy:
            return
        yield (replies := self._generate(model, trained))
        if self._has("judge"):
            compares = has_baseline and "criterion" not in self._table("judge", model)
            defaults = {"baseline": str(self._out / START / "replies.jsonl")} if compares else {}
            files = {"generations": replies.values["out"], "out": str(folder / "verdicts.jsonl")}
            yield self._command("judge", model, defaults, **files, overwrite=True)

    def _generate(self, model: str, path: str) -> Command:
        replies = str(self._out / model / "replies.jsonl")
        naming = self._naming(model, path, replies)
        return self._command("generate", model, self._as_prepared(model), **naming)

    def _naming(self, model: str, path: str, out: str) -> Table:
        return {"model": path, "name": model, "out": out, "overwrite": True}

    def _as_prepared(self, model: str) -> Table:
        """A model is tested in the terms that it was trained in."""
        settings = self._table("prepare", model) | self._table("fit", model)
        carried = ("chat_template", "template_date", "allow_control_tokens", "trust_remote_code")
        return {"evalsets": [self._sets]} | {k: settings[k] for k in carried if k in settings}

    def _command(
        self, verb: str, model_name: str | None, defaults: Table, /, **fixed: Any
    ) -> Command:
        place = f"{self._path}, [{verb}]" + (f" of {model_name}" if model_name else "")
        return Command(verb, defaults | self._table(verb, model_name) | fixed, place)

    def _table(self, name: str, model: str | None) -> Table:
        tables = self._tables(self._recipe, name, model) + self._tables(
            self._overrides, name, model
        )
        return {key: value for table in tables for key, value in table.items()}

    def _tables(self, document: Table, name: str, model: str | None) -> list[Table]:
        """What a document says for all models, and for this one."""
        own = document.get("models", {}).get(model, {})
        return [table_of(part, name, self._path) for part in (document, own)]

    def _has(self, table: str) -> bool:
        return table in self._recipe or table in self._overrides

    def _check_shape(self, place: str, document: Table) -> None:
        _check_tables(place, {k: v for k, v in document.items() if k != "models"}, RECIPE_TABLES)
        for model, tables in document.get("models", {}).items():
            require_choice("model", model, self.models)
            require(
                re.fullmatch(r"\w[\w+-]*", model) and model not in (START, "reference"),
                f"{place}: {model!r} cannot name a model's folder. Choose another name.",
            )
            require(isinstance(tables, dict), f"{place}: write the model as [models.{model}].")
            _check_tables(f"{place}, [models.{model}]", tables, _OF_A_MODEL)
            for key in _DECIDE_THE_SPLIT:
                require(
                    key not in table_of(tables, "prepare", place),
                    f"{place}: with a `{key}` of its own, {model} could train on the pairs that "
                    "it is tested on. Set it under [prepare], for all models.",
                )


def _check_tables(place: str, document: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in document:
        require(name in known, f"{place}: {name!r} is no table here. {suggestion(name, known)}")
        for key in table_of(document, name, place):
            require(
                key not in _PLACED_BY_THE_PLAN,
                f"{place}: `run` sets {name}'s `{key}` itself, within --out. Leave it out.",
            )


def _objective(fit: Command) -> str:
    return str(fit.values.get("objective", "dpo"))
