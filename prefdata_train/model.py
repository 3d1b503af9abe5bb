"""Load the starting model and its tokenizer, and make them ready to train."""

import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint
from transformers.initialization import no_init_weights
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils.hub import cached_file

from prefdata.errors import PrefdataError, require
from prefdata.formats.manifest import Manifest, TokenizerEntry, tokenizer_fingerprint
from prefdata.stop_term import Ending, stop_tokens
from prefdata.support.hub import hub_problem
from prefdata.support.terminal import one_line
from prefdata.tokens.rows import ChatEncoder
from prefdata.tokens.template import is_verbatim
from prefdata_train.config import FitSettings
from prefdata_train.families import (
    dequantising,
    linear_layers,
    loader_for,
    other_senses,
    quantisation_of,
)
from prefdata_train.forward.parity import is_out_of_memory
from prefdata_train.objectives import HeadKind

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_IS_AN_ADAPTER = "{} is an adapter. Start from a whole model; --lora-merge saves one."


def load_pretrained(loader: Any, name: str, **options: Any) -> Any:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        return loader.from_pretrained(name, **options)
    except Exception as error:  # Hub, JSON, safetensors and torch each have errors of their own.
        if problem := hub_problem(error, name):
            raise PrefdataError(f"Cannot load the model {name}: {problem}") from error
        if is_out_of_memory(error):
            raise
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        raise PrefdataError(
            f"Cannot load the model {name} ({reason}). Name a Hub model, or a folder with the "
            "weights and tokenizer of a decoder-only model."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_weights(
    name: str, config: Any, *, reward: bool, text_only: bool = False, **options: Any
) -> tuple[Any, list[str]]:
    """The model, and the weights that its files lack."""
    loader = loader_for(config, reward=reward, text_only=text_only)
    options |= dequantising(config)
    model, report = load_pretrained(loader, name, output_loading_info=True, **options)
    require(
        not any("weight_scale" in key for key in report["unexpected_keys"]),
        f"{name} is quantised with scales that transformers does not apply, so its weights would "
        "be wrong. Name the model that it was made from.",
    )
    return model, sorted(report["missing_keys"])


def file_of(model: str, name: str) -> str | None:
    """A file of a model's folder or repository, if it has that."""
    return cached_file(
        model,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,  # A cached model must work offline.
    )


def load_tokenizer(name: str, made_with: TokenizerEntry, trust_remote_code: bool) -> Any:
    """The model's tokenizer, if it made the shards, with their template and special tokens."""
    tokenizer = load_pretrained(
        transformers.AutoTokenizer, name, trust_remote_code=trust_remote_code
    )
    backend = getattr(tokenizer, "backend_tokenizer", None)
    require(
        backend and tokenizer_fingerprint(backend.to_str()) == made_with["fingerprint"],
        f"The shards were made with the tokenizer of {made_with['name']}, and the model {name} "
        f"has a different one. Prepare the data again with --tokenizer {name}.",
    )
    if not is_verbatim(made_with["chat_template"]):  # Text that was rendered still needs its own.
        tokenizer.chat_template = _with_template(tokenizer.chat_template, made_with)
    for role, token in made_with["special_tokens"].items():
        setattr(tokenizer, role, token)
    return tokenizer


def _with_template(own: Any, made_with: TokenizerEntry) -> Any:
    """The shards' template as the default, beside the others that do not contradict it."""
    trained = made_with["chat_template"]
    templates = (own if isinstance(own, dict) else {}) | {"default": trained}
    both = hashlib.sha256((trained + templates.get("tool_use", "")).encode()).hexdigest()
    if both != made_with["template_fingerprint"] and templates.pop("tool_use", None):
        logger.warning(
            "The shards were made without the model's tool_use template: leaving it out."
        )
    return templates if len(templates) > 1 else trained


def load_config(name: str, trust_remote_code: bool, **changes: Any) -> Any:
    loader = transformers.AutoConfig
    return load_pretrained(loader, name, trust_remote_code=trust_remote_code, **changes)


def starting_config(name: str, kind: HeadKind, trust_remote_code: bool) -> Any:
    """Refuses, before any weight is read, what cannot be trained."""
    require(not (Path(name) / "adapter_config.json").exists(), _IS_AN_ADAPTER.format(name))
    config = load_config(name, trust_remote_code, **({} if kind == "policy" else {"num_labels": 1}))
    require(
        dequantising(config) or not quantisation_of(config),
        f"{name} is quantised with {quantisation_of(config)}, and such weights cannot be trained. "
        "Name the model that it was made from.",
    )
    return config


def empty_model(
    config: Any, kind: HeadKind, precision: str, trust_remote_code: bool, text_only: bool = False
) -> Any:
    """A model whose weights are never written, and so take no memory."""
    loader = loader_for(config, reward=kind != "policy", text_only=text_only)
    with no_init_weights():
        try:
            model = loader.from_config(
                config, dtype=DTYPES[precision], trust_remote_code=trust_remote_code
            )
        except ValueError as error:
            raise PrefdataError(
                f"transformers has no language model for {config.name_or_path}. Choose a causal, "
                "decoder-only model."
            ) from error
    model.tie_weights()
    return model


def load_model(
    name: str,
    kind: HeadKind,
    precision: str,
    trust_remote_code: bool = False,
    text_only: bool = False,
) -> Any:
    """A language model, or a classifier with one output. Only its head may be new."""
    config = starting_config(name, kind, trust_remote_code)
    options: dict[str, Any] = {"dtype": DTYPES[precision], "trust_remote_code": trust_remote_code}
    options |= {} if kind == "policy" else {"num_labels": 1}
    model, missing = load_weights(
        name, config, reward=kind != "policy", text_only=text_only, **options
    )
    require(not getattr(model, "peft_config", None), _IS_AN_ADAPTER.format(name))  # From the Hub.
    require(
        kind == "policy" or (hasattr(model, "score") and getattr(model.score, "bias", 0) is None),
        f"{name} has no linear score head in transformers. Choose a decoder-only model.",
    )
    missing = [key for key in missing if key != "score.weight"]
    require(
        not missing,
        f"{name} has no weights for {', '.join(missing[:3])}, which would start out random. "
        "Choose a model of the kind that this objective trains.",
    )
    if kind == "odin":
        model.score.weight.data = normalize(model.score.weight.data)
    return model


def longest_input(model: Any) -> int | None:
    """LongRoPE counts as ending where it switches: past that, batching would change the scores."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None)


def choose_trained_parts(
    model: Any, kind: HeadKind, settings: FitSettings, stored: Collection[str] = ()
) -> Any:
    """Freeze what is not to be trained, and return the model, or peft's wrapper of it.

    `stored` names a checkpoint's parameters. The first release adapted all that peft could.
    """
    unread = other_senses(model)
    for name in unread:
        model.get_submodule(name).requires_grad_(False)
    if not settings.lora_rank:
        return model
    import peft

    adapted_before = {n.removeprefix("model.").split(".lora_")[0] for n in stored if ".lora_" in n}
    # By name, since for "all-linear" peft also adapts routers and whole stacks of experts.
    usual = linear_layers(model) - {*unread}
    default = sorted(usual) if adapted_before <= usual else "all-linear"
    config = peft.LoraConfig(
        task_type="CAUSAL_LM" if kind == "policy" else "SEQ_CLS",
        r=settings.lora_rank,
        lora_alpha=settings.alpha_of_lora,  # type: ignore[arg-type]
        target_modules=list(settings.lora_targets) or default,
        exclude_modules=sorted({*unread} - adapted_before) or None,
    )
    head = model.get_output_embeddings()
    is_tied = head is not None and head.weight is model.get_input_embeddings().weight
    try:
        wrapper = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    except ValueError as error:
        raise PrefdataError(f"{one_line(str(error), 300)} Correct --lora-targets.") from error
    adapted = [name for name, module in model.named_modules() if hasattr(module, "lora_A")]
    for target in settings.lora_targets:
        found = any(f".{name}".endswith(f".{target}") for name in adapted)
        is_fused = config.target_parameters and target not in (config.target_modules or ())
        require(
            found or is_fused, f"{settings.model} has no layer {target!r}. Correct --lora-targets."
        )
    require(
        not hasattr(model.get_output_embeddings(), "lora_A"),
        "The vocabulary head cannot have an adapter. Take it out of --lora-targets.",
    )
    require(
        not (is_tied and settings.lora_merge and hasattr(model.get_input_embeddings(), "lora_A")),
        "Merging an adapter into tied embeddings would change the vocabulary head too. "
        "Take them out of --lora-targets, or leave out --lora-merge.",
    )
    return wrapper


def checkpoint_layers(model: Any) -> None:
    """Recompute each layer in the backward pass. transformers' own switch needs dropout on."""
    layers = [part for part in model.modules() if isinstance(part, GradientCheckpointingLayer)]
    require(layers, "This model has no layers to recompute. Leave out --gradient-checkpointing.")
    for layer in layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


def checksum(tensors: dict[str, torch.Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def model_fingerprint(model: Any, recorded: str | None = None) -> str:
    """Changes with the weights, their precision and `config.json`, and with no library's version.

    It is `recorded` if that is this model's fingerprint in the form of the first release.
    """

    def of(config: dict[str, Any], *left_out: str) -> str:
        ignored = ("transformers_version", *left_out)
        kept = {key: value for key, value in config.items() if key[0] != "_" and key not in ignored}
        return xxhash.xxh3_128_hexdigest(json.dumps([kept, weights]).encode())

    weights, name = checksum(model.state_dict()), model.config.name_or_path
    written, _ = transformers.PreTrainedConfig.get_config_dict(name, local_files_only=True)
    if recorded in (None, of(written)):
        return of(written)
    # That form also covers transformers' defaults, of which an upgrade may have added a few.
    loaded = json.loads(model.config.to_json_string(use_diff=False))
    defaults = loaded.keys() - written.keys()
    added = (keys for count in range(4) for keys in itertools.combinations(defaults, count))
    return str(recorded) if any(of(loaded, *keys) == recorded for keys in added) else of(written)


def ending_of(tokenizer: Any, generation: Any, shards: Manifest) -> Ending | None:
    ids, poet = ChatEncoder(tokenizer, shards["tokenizer"]).ending(), shards["poet"]
    is_stored = not (poet and poet["eos"] == "drop")
    return Ending.of(ids, stop_tokens(ids, tokenizer, generation), is_stored=is_stored)
