"""The recipe that `compare` writes: a baseline, what `inspect` advises, and their controls."""

import shlex
import sys
from pathlib import Path
from typing import Any

from prefdata import cli
from prefdata.audit.advice import as_prepared, treatments
from prefdata.audit.inspection import inspect, without_junk
from prefdata.commands.prepare import selected_pairs
from prefdata.errors import require, require_choice
from prefdata.recipes.commands import Trainer, listed
from prefdata.recipes.costs import Costs
from prefdata.recipes.recipe import Recipe, Table, as_toml, parsed_assignments
from prefdata.recipes.workflow import Workflow
from prefdata.reports.settings import CONTROL, START
from prefdata.support.flags import read_recipe
from prefdata.support.settings import changed_keys, flag, values_of
from prefdata.support.settings import listed as items_in
from prefdata.support.terminal import printable, progress_display
from prefdata.table.conversation import LENGTHS

BASELINE = "baseline"
_HELD_OUT, _MOST_HELD_OUT, _MOST_PROMPTS = 0.2, 5000, 1000
_AS_MANY = 0.99  # Of the baseline's pairs. A treatment that keeps so many needs no control.
_MENDING = ("remove", "filter_last")
_NAMES = {"pairing": "even", "poet": "poet", "balance": "balanced", "balance_on": "balanced"}
_HEAD = """\
# Written by `prefdata-train compare`. Edit it, and run the same command again.
# The first model is the baseline. A model named NAME-control has as many pairs as NAME.
"""
_OF_MENDING = """\
# [prepare] mends the held-out pairs too, so that no model can win by a shortcut or by junk.
"""
_OF_THE_STOP_TERM = (
    "As in a full run, treated pairs train with the stop term, and the baseline and the controls "
    "without. To compare the pairs alone, pass --stop-weight 1, or 0."
)


class Trial:
    def __init__(self, settings: Any, training: Any, trainer: Trainer) -> None:
        self._trainer, self._out, self._costs = trainer, Path(settings.out), Costs()
        require_choice("objective", training.objective, trainer.objectives)
        objective = trainer.objectives[training.objective]
        require(objective.split == "train", "Compare with an objective for pairs, such as dpo.")
        own = parsed_assignments(settings.set)
        of_models = own.pop("models", {})
        self._tables = _merged(_tables(settings, training, objective.head == "policy"), own)
        self._notes: list[str] = []
        self._add_treatments(self._audit())
        self._tables = _merged(self._tables, {"models": of_models})
        self._add_controls()
        if objective.head == "policy" and "stop_weight" not in self._tables["fit"]:
            self._notes.append(_OF_THE_STOP_TERM)

    def text(self) -> str:
        models = self._tables["models"]
        tables = {name: table for name, table in self._tables.items() if name != "models" and table}
        for model, own in models.items():
            keys = {f"{name}.{key}": v for name, table in own.items() for key, v in table.items()}
            tables[f"models.{model}"] = keys
        return (
            _HEAD
            + _OF_MENDING * self._is_mended
            + "".join(
                f"\n[{name}]\n"
                + "".join(f"{key} = {as_toml(value)}\n" for key, value in table.items())
                for name, table in tables.items()
            )
        )

    def announce(self, file: Path) -> None:
        """Of the recipe as it stands in the file, with any edits."""
        recipe = Recipe(str(file), read_recipe(str(file)), {}, self._trainer)
        costs = self._costs.text(recipe, Workflow(recipe, self._out, sft=True))
        lines = [*self._notes, costs, f"The recipe is {file}. You may edit it."]
        print(printable("\n\n".join(lines)), file=sys.stderr)

    def _workflow(self) -> Workflow:
        return Workflow(Recipe("Settings", self._tables, {}, self._trainer), self._out, sft=True)

    def _audit(self) -> Table:
        """Of all the pairs, since the advice must hold for the full run too."""
        shared = self._tables["prepare"]
        size = None if shared.get("repeat") else shared.pop("size", None)
        self._workflow().commands(["model"])  # So that a mistake is named before the wait.
        settings = self._workflow().prepare(START).settings()
        with progress_display() as progress:
            pairs, cleaning = selected_pairs(settings), vars(settings.selection.clean)
            figures = without_junk(inspect(pairs, **cleaning, workers=None, progress=progress))
        require(not figures["held_out"], "That is a prepared folder. Name the pairs that made it.")
        require(figures["pairs"], f"{figures['advice'][0]} `prefdata inspect` shows them.")
        if size is not None and size < figures["pairs"]:
            shared["size"] = size
        if "chat_template" not in shared:
            shared |= _keys_of(as_prepared(figures, []))
        pairs_used = shared.get("size", figures["pairs"])
        shared.setdefault(
            "eval_fraction", float(f"{min(_HELD_OUT, _MOST_HELD_OUT / pairs_used):.2g}")
        )
        return figures

    def _add_treatments(self, figures: Table) -> None:
        shared, mend = self._tables["prepare"], figures["remedy"]
        of_all = _keys_of(mend["flags"])
        as_it_is = {key: listed(shared.get(key, [])) for key in _MENDING if key in of_all}
        shared |= {key: [*listed(shared.get(key, [])), *more] for key, more in of_all.items()}
        models = self._tables["models"] = {BASELINE: {"prepare": as_it_is}}
        self._is_mended, styles = bool(as_it_is), set[str]()
        for flags in treatments(figures):
            own = {k: v for k, v in _keys_of(shlex.split(flags)).items() if k not in of_all}
            name = next((name for key, name in _NAMES.items() if key in own), "mended")
            models[name] = {"prepare": own}
            styles.update(items_in([*own.get("balance_on", ()), *own.get("pairing_on", ())]))
        if not (mend["flags"] or mend["balance_on"]):
            self._notes.append(
                "`inspect` finds nothing to mend, so the usual treatments are tried."
            )
        sets = self._tables["evalset"]
        if styles - {*LENGTHS} and sets["kind"] == "plain":  # Or the baseline would win by them.
            sets |= {"kind": "plain,stratified", "on": mend["balance_on"]}
            self._tables.setdefault("report", {}).setdefault("decide_by", "stratified_accuracy")

    def _add_controls(self) -> None:
        models, workflow = self._tables["models"], self._workflow()
        pairs = {model: self._costs.of(workflow.prepare(model)).pairs for model in models}
        self._tables["models"] = controlled = {}
        for model, own in models.items():
            require(
                pairs[model],
                f"No pair is left to train {model} on. Give it more data, or raise --max-length.",
            )
            controlled[model] = own
            if pairs[model] < _AS_MANY * pairs[BASELINE]:
                size = {"prepare": {"train_size": pairs[model]}}
                controlled[model + CONTROL] = _merged(models[BASELINE], size)


def _tables(settings: Any, training: Any, is_a_policy: bool) -> Table:
    given = {key: values_of(settings)[key] for key in ("reward_model", "judge", "max_new_tokens")}
    for key, value in given.items():
        require(is_a_policy or not value, f"{flag(key)} is for a policy. Leave it out.")
    prepare = _changed(settings.selection) | _changed(settings.tokenize)
    fit = _changed(training) | {"objective": training.objective}
    loading = {key: fit[key] for key in ("precision", "trust_remote_code") if key in fit}
    tables = {
        "prepare": prepare | _given(eval_fraction=settings.eval_fraction),
        "fit": fit | {"seed": list(range(training.seed, training.seed + settings.seeds))},
        "evalset": {"kind": "plain"},
        "score": loading,
    }
    if is_a_policy:
        tables["evalset"] = {"kind": "plain,prompts", "sample": _MOST_PROMPTS}
        tables["generate"] = loading | _given(max_new_tokens=settings.max_new_tokens)
    if settings.reward_model:
        tables["reward"] = {"model": settings.reward_model} | loading
    if settings.judge:
        server = _given(base_url=settings.base_url, api_key_env=settings.api_key_env)
        tables["judge"] = {"model": settings.judge} | server
    return tables


def _given(**values: Any) -> Table:
    return {key: value for key, value in values.items() if value is not None}


def _changed(settings: Any) -> Table:
    values = values_of(settings)
    own = ((key, values[key]) for key in changed_keys(settings))
    return {key: list(value) if isinstance(value, tuple) else value for key, value in own}


def _keys_of(flags: list[str]) -> Table:
    """Flags of `prepare`, as a recipe has them."""
    keys = vars(cli.build_parser().parse_args(["prepare", *flags]))
    if "filter" in keys:  # So that all models draw one sample, and hold out the same prompts.
        keys["filter_last"] = keys.pop("filter")
    return {key: value for key, value in keys.items() if key not in ("command", "recipe")}


def _merged(tables: Table, over: Table) -> Table:
    both = {key for key in over if isinstance(tables.get(key), dict)}
    return tables | over | {key: _merged(tables[key], over[key]) for key in both}
