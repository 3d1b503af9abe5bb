"""From trained weights to a folder for `from_pretrained`: at the end of a run, or by `export`."""

import dataclasses
import json
import logging
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.nn.functional import normalize

from prefdata.errors import require
from prefdata.formats.manifest import Manifest, is_prepared, read_manifest
from prefdata.stop_term import as_ids, stop_tokens
from prefdata.support.settings import convert
from prefdata.support.storage import Location, digest
from prefdata.tokens.rows import TERMS, ChatEncoder
from prefdata.tokens.template import NO_TEMPLATE, is_verbatim, without_ending
from prefdata_train.checkpoint import RunFolder, staged, stored_names, stored_tensor
from prefdata_train.config import ExportSettings, FitSettings
from prefdata_train.model import (
    choose_trained_parts,
    file_of,
    load_model,
    load_tokenizer,
    model_fingerprint,
)
from prefdata_train.objectives import OBJECTIVES, HeadKind, implicit_reward

logger = logging.getLogger(__name__)

TRAINING_FACTS = "prefdata.json"  # For `score` and `generate`.
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


class TrainedModel:
    """The starting model again, free of ZeRO's hooks, to take the trained weights."""

    def __init__(
        self, settings: FitSettings, kind: HeadKind, inputs: dict[str, Any], names: Collection[str]
    ) -> None:
        """`inputs` has the run's `precision` and `text_only`, and its `model`'s fingerprint."""
        self._settings, self._kind = settings, kind
        torch.manual_seed(settings.seed)
        self._model = load_model(
            settings.model,
            kind,
            inputs["precision"],
            settings.trust_remote_code,
            inputs["text_only"],
        )
        require(
            model_fingerprint(self._model, inputs["model"]) == inputs["model"],
            f"{settings.model} is not the model that the run started from, or it changed during "
            "the run. Restore that model, and run the same command again.",
        )
        if settings.lora_merge:  # In bf16, most of a small update would be rounded away.
            self._model.float()
        self._wrapper = choose_trained_parts(self._model, kind, settings, names)
        self.trained_names = [
            f"model.{n}" for n, p in self._model.named_parameters() if p.requires_grad
        ]

    def take(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            if name.startswith("model."):  # ODIN's length head stays behind.
                parameter = self._model.get_parameter(name.removeprefix("model."))
                is_unit = self._kind == "odin" and parameter is self._model.score.weight
                parameter.data = (normalize(weight) if is_unit else weight).to(parameter)

    def save(self, tokenizer: Any, shards: Manifest, implicit: str | None, to: Path) -> None:
        """Write the model with the chat template and special tokens that it was trained with."""
        settings, made_with = self._settings, shards["tokenizer"]
        model = self._wrapper.merge_and_unload() if settings.lora_merge else self._wrapper
        encoder = ChatEncoder(tokenizer, made_with)
        poet = shards["poet"]
        has_endings = not poet or (poet["eos"] == "keep" and self._kind == "policy")
        facts: dict[str, Any] = {"ending": "keep" if has_endings else "drop"}
        facts |= {name: value for name, value in made_with.items() if name in TERMS}
        facts |= {"implicit": implicit} if implicit else {}
        if is_verbatim(made_with["chat_template"]):
            facts["chat_template"] = NO_TEMPLATE
        if self._kind == "policy":
            _settle_generation(model.generation_config, encoder)
        else:
            _settle_padding(model, encoder)
            if facts["ending"] == "drop" and "chat_template" not in facts:
                tokenizer.chat_template = _without_endings(tokenizer.chat_template, encoder)
        if settings.lora_rank and not settings.lora_merge:
            facts |= _name_the_base(model, settings.model)
        with staged(to) as staging:
            model.save_pretrained(staging)
            tokenizer.save_pretrained(staging)
            for name in _PROCESSOR_FILES:
                if file := file_of(settings.model, name):
                    shutil.copyfile(file, staging / name)
            (staging / TRAINING_FACTS).write_text(json.dumps(facts) + "\n")


def export(asked: ExportSettings) -> dict[str, Any]:
    checkpoint, out = Path(asked.checkpoint), Path(asked.out)
    run, names = RunFolder(str(checkpoint.resolve().parent.parent)), stored_names(checkpoint)
    require(
        names and run.is_a_run,
        f"{checkpoint} is not a checkpoint in its run's folder. Name one, as in "
        "RUN/checkpoints/step-000200.",
    )
    require(not out.exists(), f"{out} exists. Choose another --out.")
    inputs, record = run.stored_identity(), run.stored_settings()
    known = {field.name for field in dataclasses.fields(FitSettings)}
    values = {key: value for key, value in record.items() if key in known}
    for key in ("model", "shards"):  # As they were typed, wherever that was.
        typed = Path(record.get("started_in", ""), values[key])
        values[key] = getattr(asked, key) or (str(typed) if typed.exists() else values[key])
    settings = convert(
        values | {"trust_remote_code": asked.trust_remote_code}, FitSettings, str(run.path)
    )
    remedy = f"{settings.shards} is not what the run trained on. Name those shards with --shards."
    require(is_prepared(Location.of(settings.shards)), remedy)
    shards = read_manifest(Location.of(settings.shards))
    require(shards["sha256"] == inputs["shards"], remedy)
    objective = None if "custom_loss" in inputs else OBJECTIVES.get(settings.objective)
    kind = objective.head if objective else _head_in(names)
    tokenizer = load_tokenizer(settings.model, shards["tokenizer"], settings.trust_remote_code)
    model = TrainedModel(settings, kind, inputs, names)
    wanted = {*names, *model.trained_names}  # A lost file is then an error.
    model.take((name, stored_tensor(checkpoint, name, "weight")) for name in sorted(wanted))
    model.save(tokenizer, shards, implicit_reward(objective) if objective else None, out)
    return {"model": str(out)}


def _head_in(names: Collection[str]) -> HeadKind:
    is_reward = any(name.startswith("model.score.") for name in names)
    return "odin" if "head.length_weight" in names else "reward" if is_reward else "policy"


def folder_hash(folder: Path) -> str:
    """Of the files, since what a library loads from them depends on its version."""
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*.bin"))
    files += folder.glob("config.json")
    return digest([Location.of(file).hash(xxhash.xxh3_128()) for file in files])


def _name_the_base(adapter: Any, base: str) -> dict[str, Any]:
    """Have the adapter name a Hub model by its commit, and a folder from the root."""
    (config,) = adapter.peft_config.values()
    if not Path(base).is_dir():
        config.revision = Path(file_of(base, "config.json") or "").parent.name or None
        return {}
    config.base_model_name_or_path = str(Path(base).resolve())
    return {"base": {"typed": base, "hash": folder_hash(Path(base))}}


def _without_endings(templates: Any, encoder: ChatEncoder) -> Any:
    """So that other tools score a chat as the model learned to."""
    if not (ending := encoder.ending_text()):
        return templates
    if isinstance(templates, dict):
        return {name: without_ending(text, ending) for name, text in templates.items()}
    return without_ending(templates, ending)


def _settle_padding(model: Any, encoder: ChatEncoder) -> None:
    tokenizer, config = encoder.tokenizer, model.config.get_text_config()
    tokenizer.pad_token = _safe_padding(tokenizer, config, encoder.reply_ending)
    config.pad_token_id, tokenizer.padding_side = tokenizer.pad_token_id, "right"
    if hasattr(model, "peft_config"):
        logger.warning(
            "An adapter holds no model configuration. To get the trainer's scores, load it with "
            "prefdata_train.load_reward_model. Any other loader needs num_labels=1 and "
            "pad_token_id=%s.",
            tokenizer.pad_token_id,
        )


def _settle_generation(generation: Any, encoder: ChatEncoder) -> None:
    stops = stop_tokens(encoder.ending(), encoder.tokenizer, generation)
    try:
        generation.validate(strict=True)
    except ValueError:  # Some published models load with settings that transformers will not save.
        logger.warning("The model's generation settings conflict. Saving its token ids alone.")
        ids = {name: getattr(generation, name) for name in ("bos_token_id", "pad_token_id")}
        vars(generation).update(vars(type(generation)()), **ids)
    generation.eos_token_id = stops or None


def _safe_padding(tokenizer: Any, config: Any, reply_ending: str) -> str | None:
    """A special token that ends no reply: transformers reads a reward at the last other token."""
    endings = {tokenizer.eos_token_id, *as_ids(getattr(config, "eos_token_id", None))}
    specials = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    for token in filter(None, (tokenizer.pad_token, *specials)):
        number = tokenizer.convert_tokens_to_ids(token)
        in_use = number in endings or token in str(tokenizer.chat_template) + reply_ending
        if not in_use and number < config.vocab_size:
            return str(token)
    return None
