"""From a recipe to the commands that lead from its data to its report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefdata.errors import require, require_choice
from prefdata.recipes.commands import Command, listed
from prefdata.recipes.recipe import Recipe, Table
from prefdata.reports.seeds import of_a_seed
from prefdata.reports.settings import START, rivals_among
from prefdata.support.settings import settings_of
from prefdata.support.terminal import for_a_shell

_CARRIED = (
    *("chat_template", "chat_template_kwargs", "template_date", "reasoning"),
    *("allow_control_tokens", "trust_remote_code"),
)
_AUGMENTING = ("rcbt", "lift", "lift_plus")
_FILES = {
    **{"score": "scores.parquet", "generate": "replies.jsonl"},
    **{"judge": "verdicts.jsonl", "reward": "rewards.parquet"},
}
_OF_A_TRIAL = ("size", "eval_fraction", "max_steps", "reference_cache", "filter_last")


class Workflow:
    def __init__(self, recipe: Recipe, out: Path, *, sft: bool) -> None:
        self._recipe, self._out = recipe, out
        self._tuned = str(out / START / "run/model") if sft and recipe.has("sft") else None
        self._sets = str(out / "sets.parquet")
        self._length_fit = str(out / START / "length-fit.json")
        self._of_fit = settings_of(recipe.trainer.settings_for("fit"))

    def commands(self, models: Sequence[str]) -> list[Command]:
        for model in models:
            require_choice("model", model, self._recipe.models)
        # The sets come from the shared settings, whichever models are run.
        commands = [*map(self.prepare, [START, *models]), self._evalset()]
        commands += self._fit_of_length()
        commands += [self._sft()] if self._tuned else []

        fits = {(model, run): fit for model in models for run, fit in self.fits(model).items()}
        starts = {fit.values["model"] for fit in fits.values() if _is_policy(fit)}
        has_start = len(starts) == 1 and self._generates(START)
        of_start = list(self._replies(START, START, starts.pop())) if has_start else []
        commands += of_start  # Before any judge needs them, and last in the report.
        files = []
        for (model, run), fit in fits.items():
            steps = [fit, *self._evaluation(model, run, fit, has_start=has_start)]
            commands += steps
            files += [_reported(run, step) for step in steps]
        files += [_reported(START, step) for step in of_start]
        files += listed(self._recipe.table("report").get("files", []))
        defaults = {"html": str(self._out / "report.html")} | self._deciding(models)
        return [*commands, self._command("report", None, defaults, files=files, overwrite=True)]

    def _deciding(self, models: Sequence[str]) -> Table:
        """Only like models can be decided between, and policies only by what they write."""
        fits = {model: self._first_fit(model) for model in models}
        kinds = {(_is_policy(f), _is_policy(f) and self._generates(m)) for m, f in fits.items()}
        can_decide = len(rivals_among(models)) > 1 and kinds in ({(True, True)}, {(False, False)})
        if not (can_decide and self._recipe.table("report").get("decide", True)):
            return {}
        rivals = [] if self._tuned else rivals_among(models)
        lines = [f"{model}={line}" for model in rivals for line in self._full_run(model)]
        return {"decide": True, "full_run": lines}

    def _full_run(self, model: str) -> Iterator[str]:
        prepare, fit = self.prepare(model), self._first_fit(model)
        if late := prepare.values.get("filter_last"):  # With no rival, its place does not matter.
            early = listed(prepare.values.get("filter", []))
            prepare = replace(prepare, values={**prepare.values, "filter": [*early, *listed(late)]})
        left_out = {*_OF_A_TRIAL} - ({"size"} if prepare.values.get("repeat") else set())
        for program, command, places, unwanted in (
            ("prefdata", prepare, {"out": "shards"}, left_out),
            ("prefdata-train", fit, {"shards": "shards", "out": "run"}, {*left_out, "seed"}),
        ):
            values = {k: v for k, v in command.values.items() if k not in {*unwanted, *places}}
            yield for_a_shell([program, *replace(command, values=values | places).arguments()])

    def prepare(self, model: str) -> Command:
        recipe = self._recipe
        owner = recipe.models[0] if model == START else model
        start = recipe.table("fit", owner).get("model")
        require(start, f"{recipe.path} names no starting model. Set `model` under [fit].")
        require(
            recipe.table("prepare").get("inputs"),
            f"{recipe.path} names no data. Set `inputs` under [prepare].",
        )
        defaults = {"tokenizer": start} | self._as_prepared(owner, "chat_template")
        return self._command("prepare", model, defaults, out=self._shards(model))

    def _evalset(self) -> Command:
        defaults: Table = {"kind": "all", "inputs": [self._shards(START)]}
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
        values |= recipe.table("sft") | self._folders(START, START) | {"objective": "sft"}
        values |= {"seed": listed(values["seed"])[0]} if values.get("seed") else {}
        if values.get("lora_rank"):  # The others cannot start from an adapter.
            values["lora_merge"] = True
        return Command("fit", values, f"{recipe.path}, [sft]", recipe.trainer)

    def fits(self, model: str) -> dict[str, Command]:
        """By the name of each run, which is its folder too."""
        seeds = self._recipe.table("fit", model).get("seed")
        if not isinstance(seeds, list):
            return {model: self._fit(model, model)}
        fits = {(run := of_a_seed(model, s)): self._fit(model, run, seed=s) for s in seeds}
        require(
            len(fits) == len(seeds) > 0,
            f"{self._recipe.path}: the `seed` of {model} must list distinct numbers, as in [0, 1].",
        )
        return fits

    def _first_fit(self, model: str) -> Command:
        return next(iter(self.fits(model).values()))

    def _fit(self, model: str, run: str, **fixed: Any) -> Command:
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
        fixed |= self._folders(model, run) | {"model": self._tuned or own}
        fit = self._command("fit", model, defaults, **fixed)
        require_choice(f"objective of {model}", fit.values["objective"], fit.trainer.objectives)
        return fit

    def _evaluation(
        self, model: str, run: str, fit: Command, *, has_start: bool
    ) -> Iterator[Command]:
        trained = f"{fit.values['out']}/model"
        reference = {"reference": fit.values["model"]} if _is_policy(fit) else {}
        yield self._on_sets("score", model, run, trained, reference)
        if not (_is_policy(fit) and self._generates(model)):
            return
        yield from self._replies(model, run, trained)
        if judge := self._recipe.table("judge", model):
            defaults = {}
            if not judge.keys() & {"criterion", "baseline"}:
                require(
                    has_start,
                    f"{self._recipe.path}: the policies start from different models. "
                    "Give [judge] a `baseline` or a `criterion`.",
                )
                defaults["baseline"] = self._file(START, "generate")
            files = {"generations": self._file(run, "generate"), "out": self._file(run, "judge")}
            yield self._command("judge", model, defaults, **files, overwrite=True)

    def _replies(self, model: str, run: str, path: str) -> Iterator[Command]:
        yield self._on_sets("generate", model, run, path, {})
        if self._recipe.has("reward"):
            fit = {"length_fit": self._length_fit} if self._fit_of_length() else {}
            yield self._rewarding(self._file(run, "generate"), self._file(run, "reward"), fit)

    def _fit_of_length(self) -> list[Command]:
        """A reward model likes length too, so what length alone earns is taken off its scores."""
        recipe = self._recipe
        if not recipe.has("reward") or "length_fit" in recipe.table("reward"):
            return []
        require(recipe.table("reward").get("model"), f"{recipe.path}: give [reward] a `model`.")
        values = {"set": ["plain"], "save_length_fit": self._length_fit}
        return [self._rewarding(self._sets, self._file(START, "score"), values)]

    def _rewarding(self, source: str, out: str, values: Table) -> Command:
        values = self._recipe.table("reward") | values
        values |= {"evalsets": [source], "out": out, "overwrite": True}
        return Command("score", values, f"{self._recipe.path}, [reward]", self._recipe.trainer)

    def _generates(self, model: str) -> bool:
        """Whether there are prompts for a policy to answer."""
        kinds = str(self._recipe.table("evalset").get("kind", "all")).split(",")
        generate, judge = (self._recipe.table(name, model) for name in ("generate", "judge"))
        has_prompts = "evalsets" in generate or bool({"all", "prompts", "instructions"} & {*kinds})
        require(
            has_prompts or not (generate or judge or self._recipe.has("reward")),
            f"{self._recipe.path}: there is nothing to answer. Add prompts to [evalset]'s `kind`.",
        )
        return has_prompts

    def _on_sets(self, verb: str, model: str, run: str, path: str, defaults: Table) -> Command:
        defaults = defaults | {"evalsets": [self._sets]} | self._as_prepared(model, *_CARRIED)
        fixed = {"model": path, "name": run, "out": self._file(run, verb)}
        return self._command(verb, model, defaults, **fixed, overwrite=True)

    def _as_prepared(self, model: str, *keys: str) -> Table:
        """A model is tested in the terms that it was trained in."""
        settings = self._recipe.table("prepare", model) | self._recipe.table("fit", model)
        return {key: settings[key] for key in keys if key in settings}

    def _shards(self, model: str) -> str:
        return str(self._out / model / "shards")

    def _folders(self, model: str, run: str) -> Table:
        return {"shards": self._shards(model), "out": str(self._out / run / "run")}

    def _file(self, run: str, table: str) -> str:
        return str(self._out / run / _FILES[table])

    def _command(self, verb: str, owner: str | None, defaults: Table, /, **fixed: Any) -> Command:
        place = f"{self._recipe.path}, [{verb}]" + (f" of {owner}" if owner else "")
        values = defaults | self._recipe.table(verb, owner) | fixed
        return Command(verb, values, place, self._recipe.trainer)


def _reported(run: str, step: Command) -> str:
    """In a reward model's scores of replies, a name would be the scorer's."""
    out = str(step.values["out"])
    return out if out.endswith(_FILES["reward"]) else f"{run}={out}"


def _wording_in(table: Table) -> Table:
    return {key: value for key, value in table.items() if key.startswith("wording")}


def _is_policy(fit: Command) -> bool:
    return bool(fit.objective.head == "policy")
