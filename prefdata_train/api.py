"""The commands, for Python. Each checks its arguments before it imports torch."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from prefdata.errors import import_extra
from prefdata.recipes import compare as trials
from prefdata.recipes.commands import Trainer
from prefdata.recipes.recipe import as_toml
from prefdata.recipes.run import RunSettings, run_recipe
from prefdata.support.arguments import keywords_of
from prefdata.support.settings import convert
from prefdata.tokens.template import LoadedTokenizer
from prefdata_train.arguments import Model, Shards, StrPath, settings_for
from prefdata_train.config import CompareSettings, FitSettings, has_a_gpu, require_train_extra
from prefdata_train.inference.settings import GenerateSettings, ScoreSettings
from prefdata_train.objectives import OBJECTIVES, Objective

if TYPE_CHECKING:
    import pyarrow as pa


TRAINER = Trainer(
    "prefdata_train",
    {"fit": FitSettings, "score": ScoreSettings, "generate": GenerateSettings},
    OBJECTIVES,
    has_a_gpu,
)


@keywords_of(FitSettings)
def fit(
    shards: StrPath | Shards,
    *,
    objective: "str | Objective" = FitSettings.objective,
    **settings: Any,
) -> dict[str, Any]:
    """Train, or resume, and return the last step's metrics with the saved model's path.

    `model` and `out` are required. `objective` is a name, or an `Objective` that holds a loss of
    your own.
    """
    folder = os.fspath(shards.folder if isinstance(shards, Shards) else shards)
    checked = convert(settings | {"shards": folder}, FitSettings, "Settings")
    require_train_extra()
    from prefdata_train.train import train

    return train(checked, objective)


@keywords_of(ScoreSettings)
def score(
    model: StrPath | Model,
    pairs: Any,
    *,
    tokenizer: LoadedTokenizer | None = None,
    reference: StrPath | Model | None = None,
    out: StrPath | None = None,
    **settings: Any,
) -> "pa.Table":
    """Return the rows, in their order, with `chosen_score` and `rejected_score`.

    `pairs` is a pipeline, an evaluation set, or anything that `prefdata.read` takes. Prompts that
    list replies with no label come back with a list of `scores`. A row that cannot be scored has
    null scores, and its reason in `skipped`. `tokenizer` defaults to the model's own.
    """
    settings |= {"model": model, "reference": reference, "out": out}
    checked, loaded = settings_for(ScoreSettings, settings, pairs, tokenizer)
    import_extra("torch", "train")
    from prefdata_train.inference.score import score as scored

    return scored(checked, [pairs], loaded, with_text=True).rows


@keywords_of(GenerateSettings)
def generate(
    model: StrPath | Model,
    prompts: Any,
    *,
    tokenizer: LoadedTokenizer | None = None,
    out: StrPath | None = None,
    **settings: Any,
) -> "pa.Table":
    """Return a policy's `output` and `finish_reason` for each distinct prompt.

    `prompts` is a list of texts or chats, an evaluation set, a pipeline, or an input of
    `prefdata.read`, which needs no replies. With `out`, an interrupted call resumes. `tokenizer`
    defaults to the model's own.
    """
    settings |= {"model": model, "out": out}
    checked, loaded = settings_for(GenerateSettings, settings, prompts, tokenizer)
    if isinstance(prompts, list | tuple) and all(isinstance(p, str | list) for p in prompts):
        prompts = [{"prompt": prompt} for prompt in prompts]
    import_extra("torch", "train")
    from prefdata_train.inference.generate import generate as generated

    return generated(checked, [prompts], loaded).rows


@keywords_of(RunSettings)
def run(
    recipe: StrPath,
    out: StrPath,
    *,
    set: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Any:
    """Run a recipe, or resume it, and return its `prefdata.Report`.

    Here `set` is a dict, as in {"fit.epochs": 2}.
    """
    values = settings | {"file": os.fspath(recipe), "out": os.fspath(out)}
    values["set"] = _assignments(set)
    return run_recipe(convert(values, RunSettings, "Settings"), TRAINER)()


@keywords_of(CompareSettings)
def compare(pairs: Any, *, set: Mapping[str, Any] | None = None, **settings: Any) -> Any:
    """Train a baseline and the advised treatments, and return a `prefdata.Report` with a `winner`.

    `pairs` is a pipeline, or anything that `prefdata.read` takes. `model` and `out` are required.
    `set` is a dict of any other keys of the recipe, as in {"generate.temperature": 1}.
    """
    settings |= {"set": _assignments(set), "inputs": trials.inputs_for(pairs, settings.get("out"))}
    checked = convert(settings, CompareSettings, "Settings")
    return trials.compare(checked, checked.training, TRAINER)()


def _assignments(values: Mapping[str, Any] | None) -> list[str]:
    return [f"{key}={as_toml(value)}" for key, value in (values or {}).items()]
