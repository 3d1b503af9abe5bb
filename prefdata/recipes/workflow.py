"""From a recipe to the commands that lead from its data to its report."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from prefdata.errors import require, require_choice
from prefdata.recipes.commands import Command, listed
from prefdata.recipes.recipe import START, Recipe, Table
from prefdata.support.settings import settings_of

_CARRIED = (
    *("chat_template", "chat_template_kwargs", "template_date", "reasoning"),
    *("allow_control_tokens", "trust_remote_code"),
)
_AUGMENTING = ("rcbt", "lift", "lift_plus")


class Workflow:
    def __init__(self, recipe: Recipe, out: Path, *, sft: bool) -> None:
        self._recipe, self._out = recipe, out
        self._tuned = str(out / START / "run/model") if sft and recipe.has("sft") else None
        self._sets = str(out / "sets.parquet")
        self._of_fit = settings_of(recipe.trainer.settings_for("fit"))

    def commands(self, models: Sequence[str]) -> list[Command]:
        for model in models:
            require_choice("model", model, self._recipe.models)
        # The sets come from the shared settings, whichever models are run.
        commands = [*map(self._prepare, [START, *models]), self._evalset()]
        commands += [self._sft()] if self._tuned else []

        fits = {model: self._fit(model) for model in models}
        starts = {fit.values["model"] for fit in fits.values() if _is_policy(fit)}
        has_baseline = len(starts) == 1 and self._generates(START)
        files = []
        for model, fit in fits.items():
            steps = list(self._evaluation(model, fit, has_baseline=has_baseline))
            commands += [fit, *steps]
            files += [f"{model}={step.values['out']}" for step in (*steps, fit)]
        if has_baseline:  # Before any judge needs it, and last in the report.
            baseline = self._generate(START, starts.pop())
            commands.insert(commands.index(fits[models[0]]), baseline)
            files.append(f"{START}={baseline.values['out']}")
        files += listed(self._recipe.table("report").get("files", []))
        page = {"html": str(self._out / "report.html")}
        return [*commands, self._command("report", None, page, files=files, overwrite=True)]

    def _prepare(self, model: str) -> Command:
        recipe = self._recipe
        owner = recipe.models[0] if model == START else model
        start = recipe.table("fit", owner).get("model")
        require(start, f"{recipe.path} names no starting model. Set `model` under [fit].")
        require(
            recipe.table("prepare").get("inputs"),
            f"{recipe.path} names no data. Set `inputs` under [prepare].",
        )
        defaults = {"tokenizer": start} | self._as_prepared(owner, "chat_template")
        return self._command("prepare", model, defaults, out=self._folders(model)["shards"])

    def _evalset(self) -> Command:
        defaults: Table = {"kind": "all", "inputs": [self._folders(START)["shards"]]}
        tables = (self._recipe.table("prepare", model) for model in self._recipe.models)
        wordings = [_wording_in(t) for t in tables if any(map(t.get, _AUGMENTING))]
        has_own = bool(_wording_in(self._recipe.table("evalset")))
        require(
            has_own or all(wording == wordings[0] for wording in wordings),
            f"{self._recipe.path}: the models word their length instructions differently. "
            "Choose the `wording` to test them in, under [evalset].",
        )
        if wordings and not has_own:
            defaults |= wordings[0]
        return self._command("evalset", None, defaults, out=self._sets, overwrite=True)

    def _sft(self) -> Command:
        recipe = self._recipe
        require(
            recipe.table("prepare").get("sft_fraction"),
            f"{recipe.path}: [sft] has no pairs to train on. Set `sft_fraction` under [prepare].",
        )
        values = {k: v for k, v in recipe.table("fit").items() if self._of_fit[k].group != "loss"}
        values |= recipe.table("sft") | self._folders(START) | {"objective": "sft"}
        if values.get("lora_rank"):  # The others cannot start from an adapter.
            values["lora_merge"] = True
        return Command("fit", values, f"{recipe.path}, [sft]", recipe.trainer)

    def _fit(self, model: str) -> Command:
        own, shared = (self._recipe.table("fit", name).get("model") for name in (model, None))
        require(
            not self._tuned or own == shared,
            f"{self._recipe.path}: {model} names a starting model of its own, but starts from "
            "[sft]'s. Give it a recipe of its own.",
        )
        defaults = {
            "reference_cache": str(self._out / "reference"),
            "objective": self._of_fit["objective"].default,
        }
        fit = self._command(
            "fit", model, defaults, **self._folders(model), model=self._tuned or own
        )
        require_choice(f"objective of {model}", fit.values["objective"], fit.trainer.objectives)
        return fit

    def _evaluation(self, model: str, fit: Command, *, has_baseline: bool) -> Iterator[Command]:
        trained = f"{fit.values['out']}/model"
        reference = {"reference": fit.values["model"]} if _is_policy(fit) else {}
        yield self._on_sets("score", model, trained, "scores.parquet", reference)
        if not (_is_policy(fit) and self._generates(model)):
            return
        yield (replies := self._generate(model, trained))
        if judge := self._recipe.table("judge", model):
            defaults = {}
            if not judge.keys() & {"criterion", "baseline"}:
                require(
                    has_baseline,
                    f"{self._recipe.path}: the policies start from different models. "
                    "Give [judge] a `baseline` or a `criterion`.",
                )
                defaults["baseline"] = str(self._out / START / "replies.jsonl")
            out = str(self._out / model / "verdicts.jsonl")
            files = {"generations": replies.values["out"], "out": out}
            yield self._command("judge", model, defaults, **files, overwrite=True)

    def _generates(self, model: str) -> bool:
        """Whether there are prompts for a policy to answer."""
        kinds = str(self._recipe.table("evalset").get("kind", "all")).split(",")
        generate, judge = (self._recipe.table(name, model) for name in ("generate", "judge"))
        has_prompts = "evalsets" in generate or bool({"all", "prompts", "instructions"} & {*kinds})
        require(
            has_prompts or not (generate or judge),
            f"{self._recipe.path}: there is nothing to answer. Add prompts to [evalset]'s `kind`.",
        )
        return has_prompts

    def _generate(self, model: str, path: str) -> Command:
        return self._on_sets("generate", model, path, "replies.jsonl", {})

    def _on_sets(self, verb: str, model: str, path: str, out: str, defaults: Table) -> Command:
        defaults = defaults | {"evalsets": [self._sets]} | self._as_prepared(model, *_CARRIED)
        fixed = {"model": path, "name": model, "out": str(self._out / model / out)}
        return self._command(verb, model, defaults, **fixed, overwrite=True)

    def _as_prepared(self, model: str, *keys: str) -> Table:
        """A model is tested in the terms that it was trained in."""
        settings = self._recipe.table("prepare", model) | self._recipe.table("fit", model)
        return {key: settings[key] for key in keys if key in settings}

    def _folders(self, model: str) -> Table:
        return {"shards": str(self._out / model / "shards"), "out": str(self._out / model / "run")}

    def _command(self, verb: str, owner: str | None, defaults: Table, /, **fixed: Any) -> Command:
        place = f"{self._recipe.path}, [{verb}]" + (f" of {owner}" if owner else "")
        values = defaults | self._recipe.table(verb, owner) | fixed
        return Command(verb, values, place, self._recipe.trainer)


def _wording_in(table: Table) -> Table:
    return {key: value for key, value in table.items() if key.startswith("wording")}


def _is_policy(fit: Command) -> bool:
    return bool(fit.objective.head == "policy")
