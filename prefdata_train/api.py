"""The commands, for Python. Each checks its arguments before it imports torch."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from prefdata.errors import import_extra, require
from prefdata.support.settings import convert, explained_by
from prefdata.tokens.template import LoadedTokenizer, Reasoning
from prefdata_train.arguments import Model, Prepared, StrPath, as_plain, plain, settings_for
from prefdata_train.config import FitSettings, require_train_extra
from prefdata_train.evaluation.settings import GenerateSettings, ScoreSettings
from prefdata_train.objectives import Objective
from prefdata_train.recipes.run import RunSettings, run_recipe

if TYPE_CHECKING:
    import pyarrow as pa


@explained_by(FitSettings)
def fit(
    shards: StrPath | Prepared,
    *,
    model: StrPath = FitSettings.model,
    out: StrPath = FitSettings.out,
    objective: "str | Objective" = FitSettings.objective,
    trust_remote_code: bool = FitSettings.trust_remote_code,
    beta: float | None = FitSettings.beta,
    alpha: float | None = FitSettings.alpha,
    gamma_beta_ratio: float | None = FitSettings.gamma_beta_ratio,
    rc_scoring: Literal["joint", "response"] | None = FitSettings.rc_scoring,
    rc_both_weight: float | None = FitSettings.rc_both_weight,
    stop_weight: float | None = FitSettings.stop_weight,
    stop_form: Literal["hold", "likelihood"] = FitSettings.stop_form,
    nll_weight: float | None = FitSettings.nll_weight,
    batch_size: int = FitSettings.batch_size,
    epochs: int | None = FitSettings.epochs,
    max_steps: int | None = FitSettings.max_steps,
    learning_rate: float | None = FitSettings.learning_rate,
    schedule: Literal["cosine", "linear", "constant"] = FitSettings.schedule,
    warmup: float = FitSettings.warmup,
    weight_decay: float = FitSettings.weight_decay,
    max_grad_norm: float | None = FitSettings.max_grad_norm,
    seed: int = FitSettings.seed,
    lora_rank: int | None = FitSettings.lora_rank,
    lora_alpha: float | None = FitSettings.lora_alpha,
    lora_targets: str | Sequence[str] = FitSettings.lora_targets,
    lora_merge: bool = FitSettings.lora_merge,
    precision: Literal["fp32", "bf16"] | None = FitSettings.precision,
    zero: Literal[0, 1, 2, 3] | None = FitSettings.zero,
    micro_batch_tokens: int | None = FitSettings.micro_batch_tokens,
    gradient_checkpointing: bool = FitSettings.gradient_checkpointing,
    offload_optimizer: bool = FitSettings.offload_optimizer,
    deepspeed_config: StrPath | None = FitSettings.deepspeed_config,
    checkpoint_every: int = FitSettings.checkpoint_every,
    keep_checkpoints: int = FitSettings.keep_checkpoints,
    eval_every: int = FitSettings.eval_every,
    eval_pairs: int = FitSettings.eval_pairs,
    reference_cache: StrPath | None = FitSettings.reference_cache,
    tensorboard: bool = FitSettings.tensorboard,
    wandb: str | None = FitSettings.wandb,
) -> dict[str, Any]:
    """Train, or resume, and return the last step's metrics with the saved model's path.

    `model` and `out` are required. `objective` is a name, or an `Objective` that holds a loss of
    your own.
    """
    values = as_plain(locals(), "objective")
    values["shards"] = str(shards.folder) if isinstance(shards, Prepared) else values["shards"]
    checked = convert(values, FitSettings, "Settings")
    require_train_extra()
    from prefdata_train.train import train

    return train(checked, objective)


@explained_by(ScoreSettings)
def score(
    model: StrPath | Model,
    pairs: Any,
    *,
    tokenizer: LoadedTokenizer | None = None,
    reference: StrPath | Model | None = None,
    out: StrPath | None = None,
    overwrite: bool = ScoreSettings.overwrite,
    name: str | None = ScoreSettings.name,
    set: str | Sequence[str] = ScoreSettings.set,
    chat_template: StrPath | None = ScoreSettings.chat_template,
    chat_template_kwargs: str | Mapping[str, Any] | None = ScoreSettings.chat_template_kwargs,
    reasoning: Reasoning | None = ScoreSettings.reasoning,
    template_date: str = ScoreSettings.template_date,
    allow_control_tokens: bool = ScoreSettings.allow_control_tokens,
    max_length: int | None = ScoreSettings.max_length,
    precision: Literal["fp32", "bf16"] = ScoreSettings.precision,
    trust_remote_code: bool = ScoreSettings.trust_remote_code,
    implicit: Literal["log-ratio", "mean-log-ratio", "mean-logp"] | None = ScoreSettings.implicit,
    prefixes: bool = ScoreSettings.prefixes,
    prefix_tokens: str = ScoreSettings.prefix_tokens,
    ending: Literal["keep", "drop"] | None = ScoreSettings.ending,
    truncate: bool = ScoreSettings.truncate,
    batch_tokens: int = ScoreSettings.batch_tokens,
) -> "pa.Table":
    """Return the rows, in their order, with `chosen_score` and `rejected_score`.

    `pairs` is a pipeline, an evaluation set, or anything that `prefdata.read` takes. Prompts that
    list replies with no label come back with a list of `scores`. A row that cannot be scored has
    null scores, and its reason in `skipped`. `tokenizer` defaults to the model's own.
    """
    settings, loaded = settings_for(ScoreSettings, locals(), "pairs")
    import_extra("torch", "train")
    from prefdata_train.evaluation.score import score as scored

    return scored(settings, [pairs], loaded, with_text=True).rows


@explained_by(GenerateSettings)
def generate(
    model: StrPath | Model,
    prompts: Any,
    *,
    tokenizer: LoadedTokenizer | None = None,
    out: StrPath | None = None,
    overwrite: bool = GenerateSettings.overwrite,
    name: str | None = GenerateSettings.name,
    set: str | Sequence[str] = GenerateSettings.set,
    chat_template: StrPath | None = GenerateSettings.chat_template,
    chat_template_kwargs: str | Mapping[str, Any] | None = GenerateSettings.chat_template_kwargs,
    reasoning: Reasoning | None = GenerateSettings.reasoning,
    template_date: str = GenerateSettings.template_date,
    allow_control_tokens: bool = GenerateSettings.allow_control_tokens,
    max_length: int | None = GenerateSettings.max_length,
    precision: Literal["fp32", "bf16"] = GenerateSettings.precision,
    trust_remote_code: bool = GenerateSettings.trust_remote_code,
    max_new_tokens: int = GenerateSettings.max_new_tokens,
    temperature: float = GenerateSettings.temperature,
    top_p: float = GenerateSettings.top_p,
    seed: int = GenerateSettings.seed,
    batch_size: int = GenerateSettings.batch_size,
) -> "pa.Table":
    """Return a policy's `output` and `finish_reason` for each distinct prompt.

    `prompts` is a list of texts or chats, an evaluation set, a pipeline, or an input of
    `prefdata.read`, which needs no replies. With `out`, an interrupted call resumes. `tokenizer`
    defaults to the model's own.
    """
    settings, loaded = settings_for(GenerateSettings, locals(), "prompts")
    if isinstance(prompts, list | tuple) and all(isinstance(p, str | list) for p in prompts):
        prompts = [{"prompt": prompt} for prompt in prompts]
    import_extra("torch", "train")
    from prefdata_train.evaluation.generate import generate as generated

    return generated(settings, [prompts], loaded).rows


@explained_by(RunSettings)
def run(
    recipe: StrPath,
    out: StrPath,
    *,
    set: Mapping[str, Any] | None = None,
    only: str | Sequence[str] = RunSettings.only,
    sft: bool = RunSettings.sft,
    launcher: str | None = RunSettings.launcher,
    dry_run: bool = RunSettings.dry_run,
) -> Any:
    """Run a recipe, or resume it, and return its `prefdata.Report`.

    Here `set` is a dict, as in {"fit.epochs": 2}.
    """
    values = as_plain(locals(), "recipe") | {"file": os.fspath(recipe)}
    values["set"] = [f"{key}={_as_toml(value)}" for key, value in (set or {}).items()]
    last = run_recipe(convert(values, RunSettings, "Settings"))
    return last and last.figures()


def _as_toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json.dumps(k)} = {_as_toml(v)}" for k, v in value.items()) + "}"
    require(value is not None, "A recipe has no None. Leave that key out of `set`.")
    return json.dumps(value, ensure_ascii=False, default=plain)
