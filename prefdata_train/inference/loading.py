"""Load a trained model, ours or anyone's, and refuse one with weights that would be random."""

import contextlib
import copy
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import torch
import transformers
from transformers.integrations import deepspeed
from transformers.utils.peft_utils import find_adapter_config_file

from prefdata.errors import PrefdataError, import_extra, require
from prefdata.formats.upgrade import training_facts_today
from prefdata.support.arguments import checked
from prefdata.support.settings import settings_of
from prefdata.support.storage import digest
from prefdata.support.version import __version__
from prefdata.tokens.mistral import refuse_mistral_common
from prefdata.tokens.rows import TERMS, ChatEncoder
from prefdata.tokens.template import NO_TEMPLATE, ChatTemplate, read_template
from prefdata_train.inference.settings import OF_A_FILE, UNNAMED, ModelSettings, ScoreSettings
from prefdata_train.model import (
    DTYPES,
    file_of,
    load_config,
    load_pretrained,
    load_weights,
    longest_input,
)
from prefdata_train.saving import TRAINING_FACTS, folder_hash

logger = logging.getLogger(__name__)
_OWN_HEADS = {
    "LlamaForRewardModelWithGating": "ArmoRM",
    "InternLM2ForRewardModel": "InternLM2-reward",
}
_NO_LIMIT = 1 << 30
_WEIGHTS_SHARE = 0.8  # Of a device's free memory. The rest is for activations.


def load_tokenizer(name: str, settings: ModelSettings, tokenizer: Any = None) -> Any:
    trust = settings.trust_remote_code
    if tokenizer is None:
        _refuse_a_head_of_its_own(name)
        tokenizer = load_pretrained(transformers.AutoTokenizer, name, trust_remote_code=trust)
    refuse_mistral_common(tokenizer, name)
    return tokenizer


def _refuse_a_head_of_its_own(name: str) -> None:
    text = Path(file).read_text() if (file := file_of(name, "config.json")) else ""
    for architecture, family in _OWN_HEADS.items():
        require(
            f'"{architecture}"' not in text,
            f"{name} is of the family {family}, whose reward needs code of its own. Load it as "
            "its card shows, and give pairs.score() a function of `prompts` and `completions`.",
        )


def encoder_of(tokenizer: Any, settings: ModelSettings) -> ChatEncoder:
    """As the flags say, or else as the model was trained."""

    def adds_bos() -> bool:
        return tokenizer.bos_token_id in tokenizer("")["input_ids"][:1]

    terms, record = {"template_date": settings.template_date}, _training_facts(settings.model)
    for name in ("chat_template", *TERMS):
        if (given := getattr(settings, name, None)) is not None:
            terms[name] = given
        elif name in record:
            if record[name] not in ({}, ChatTemplate.reasoning):
                logger.info("%s: %s, as the model was trained", name, json.dumps(record[name]))
            terms[name] = record[name]
    if "chat_template" in terms:
        require(
            settings.chat_template or terms["chat_template"] == NO_TEMPLATE,
            f"{TRAINING_FACTS} of {settings.model} names a file. Pass it as --chat-template.",
        )
        terms["chat_template"] = read_template(terms["chat_template"], adds_bos)
    require(
        tokenizer.chat_template or "chat_template" in terms,
        f"{settings.model} has no chat template. Pass --chat-template with a Jinja file, with "
        "`plain` for User: and Assistant: turns, `none` for bare text, or `pair` for a "
        "cross-encoder.",
    )
    encoder = ChatEncoder(tokenizer, terms, allow_control_tokens=settings.allow_control_tokens)
    encoder.renderer.warn_of_unread_arguments()
    return encoder


@checked
def load_reward_model(name: str | os.PathLike[str], *, trust_remote_code: bool = False) -> Any:
    """A saved reward model, on the CPU and in fp32, as a sequence classifier of transformers.

    Unlike the auto class, this loads a family that has no classifier there, and merges an adapter.
    """
    _refuse_a_head_of_its_own(name := os.fspath(name))
    tokenizer = load_pretrained(
        transformers.AutoTokenizer, name, trust_remote_code=trust_remote_code
    )
    model = _load(name, "fp32", trust_remote_code, tokenizer, reward=True)
    model.name_or_path = name  # Not an adapter's base, which lacks the record of the training.
    return model


def load_trained(
    name: str, settings: ModelSettings, tokenizer: Any, *, reward: bool, loaded: Any = None
) -> Any:
    """A classifier with one output, or a language model, frozen and on the device."""
    if loaded is not None:
        return _borrowed(loaded, name, reward=reward)
    trust = settings.trust_remote_code
    with _unpartitioned():
        model = _load(name, settings.precision, trust, tokenizer, reward=reward)
    model.requires_grad_(False)
    if not torch.cuda.is_available():
        return model
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    if model.get_memory_footprint() < _WEIGHTS_SHARE * torch.cuda.mem_get_info(device)[0]:
        return model.to(device)
    logger.warning(
        "%s does not fit on one GPU. Spreading it over all of them and the CPU: slower.", name
    )
    return spread(model)


@contextlib.contextmanager
def _unpartitioned() -> Iterator[None]:
    """Once a trainer has set up ZeRO-3, transformers partitions every model that it loads."""
    known, name = vars(deepspeed), "_hf_deepspeed_config_weak_ref"
    config, known[name] = known.get(name), None
    try:
        yield
    finally:
        known[name] = config


def _borrowed(model: Any, name: str, *, reward: bool) -> Any:
    """A copy that shares the user's weights, so that theirs keeps its mode and its attention."""
    if hasattr(model, "active_peft_config"):  # Its adapters are inside the model that it wraps.
        require(
            not model.active_peft_config.is_prompt_learning,
            "An adapter that learns a prompt cannot be used here. Use LoRA, or a whole model.",
        )
        model = model.get_base_model()
    is_policy = model.get_output_embeddings() is not None
    require(
        model.base_model is not model,
        f"{name} has no head. Load it with AutoModelForSequenceClassification or "
        "AutoModelForCausalLM.",
    )
    require(
        is_policy != reward,
        f"{name} is a policy. Give it to score(), with its starting model as the reference."
        if reward
        else f"{name} has no vocabulary head. Pass a causal language model.",
    )
    _require_one_output(model, name, reward=reward)
    require(
        model.dtype in DTYPES.values(),
        f"{name} is in {model.dtype}. Convert it with .float() or .bfloat16().",
    )
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    return copy.deepcopy(model, shared).eval()


def spread(model: Any, most_bytes: dict[Any, Any] | None = None, folder: str | None = None) -> Any:
    accelerate = import_extra("accelerate", "train")  # It comes with peft.
    layers = list(model._no_split_modules or ())
    most_bytes = most_bytes or {
        device: int(_WEIGHTS_SHARE * free)
        for device, free in accelerate.utils.get_max_memory().items()
    }
    places = accelerate.infer_auto_device_map(model, most_bytes, no_split_module_classes=layers)
    return accelerate.dispatch_model(model, places, offload_dir=folder)


def _base_of(name: str, adapter: dict[str, Any]) -> str:
    """The model that an adapter was trained on. Another with that name would be silently wrong."""
    base, known = adapter["base_model_name_or_path"], _training_facts(name).get("base")
    if not known:
        if Path(base).is_dir() and not Path(base).is_absolute():
            logger.warning(
                "%s names its base by the relative path %s. Check that this is it.", name, base
            )
        return str(base)
    if not (Path(base).is_absolute() or Path(base).exists()):  # We wrote a full path.
        logger.warning("%s now names %s on the Hub as its base. Check that this is it.", name, base)
        return str(base)
    for folder in map(Path, (base, known["typed"])):
        if folder.is_dir() and folder_hash(folder) == known["hash"]:
            return str(folder)
    raise PrefdataError(
        f"{name} is an adapter of {base}, which is gone or has changed. Set "
        "base_model_name_or_path in its adapter_config.json to where that model is."
    )


def warn_of_another_base(name: str, reference: str) -> None:
    base = _adapter_config(name).get("base_model_name_or_path")
    known = _training_facts(name).get("base")
    if base not in (None, reference) and not (
        known and Path(reference).is_dir() and folder_hash(Path(reference)) == known["hash"]
    ):
        logger.warning("%s is an adapter of %s, and --reference names %s.", name, base, reference)


def _load(name: str, precision: str, trust: bool, tokenizer: Any, *, reward: bool) -> Any:
    adapter = _adapter_config(name)
    base = _base_of(name, adapter) if adapter.get("base_model_name_or_path") else name
    options: dict[str, Any] = {"revision": adapter["revision"]} if adapter.get("revision") else {}
    config = load_config(base, trust, **options)
    options |= {"dtype": DTYPES[precision], "trust_remote_code": trust}
    if reward and adapter:  # It holds no configuration of its own.
        options["num_labels"] = 1
    peft: Any = import_extra("peft", "train") if adapter else None
    keys = peft.load_peft_weights(name, "cpu") if adapter else ()
    saved = {part for key in keys for part in key.split(".")}
    # On the other class of a multimodal family, an adapter would find no layer, and do nothing.
    text_only = bool(adapter) and saved.isdisjoint(("language_model", "text_model"))
    model, missing = load_weights(base, config, reward=reward, text_only=text_only, **options)
    if reward and adapter:
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    if adapter:
        missing = [key for key in missing if key.split(".")[0] not in saved]
        model = peft.PeftModel.from_pretrained(model, name).merge_and_unload()
    remedy = "If it is a policy, pass its starting model as --reference." if reward else ""
    require(
        not missing,
        f"{name} has no weights for {', '.join(missing[:3])}, which would be random. "
        + (remedy or "Name a causal language model."),
    )
    _require_one_output(model, name, reward=reward)
    return model.eval()


def _require_one_output(model: Any, name: str, *, reward: bool) -> None:
    require(
        not reward or model.config.num_labels == 1,
        f"{name} has {model.config.num_labels} outputs. Name a reward model, which has one.",
    )


def warn_of_no_record(name: str) -> None:
    """For a loaded model, which may have lost its origin, as a merged adapter has."""
    if not _training_facts(name):
        logger.warning(
            "%s has no record of its training, so replies get the template's ending. If prefdata "
            'trained it, name the folder that `fit` saved instead. If not, pass ending="keep"',
            name,
        )


def as_trained(name: str, setting: str, asked: str | None, default: str | None) -> str | None:
    """A setting of `score`: as `asked`, or else as the model's own record says."""
    if asked:
        logger.info("%s: %s, as --%s says", setting, asked, setting)
        return asked
    choices = get_args(get_args(settings_of(ScoreSettings)[setting].hint)[0])
    value: str | None = _training_facts(name).get(setting)
    require(
        value is None or value in choices,
        f"{TRAINING_FACTS} of {name} does not give the {setting} as {' or '.join(choices)}. "
        f"Mend it, or pass --{setting}.",
    )
    if value:
        logger.info("%s: %s, as the model was trained", setting, value)
    elif default:
        logger.info("%s: %s, as no %s with the model gives it", setting, default, TRAINING_FACTS)
    return value or default


def longest_sequence(model: Any, asked: int | None) -> int:
    """The most tokens that the model reads, or fewer if the user `asked` for that."""
    limit = _positions(model)
    require((asked or 0) <= limit, f"The model reads at most {limit:,} tokens. Lower --max-length.")
    return asked or limit


def weights_hash(name: str) -> str:
    return folder_hash(_folder_of(name))


def fingerprint(settings: ScoreSettings) -> str:
    """Changes with anything that could change a score."""
    folder, adapter = _folder_of(settings.model), _adapter_config(settings.model)
    base = Path(adapter.get("base_model_name_or_path") or folder)
    named = (Path(each) for each in (settings.chat_template, settings.length_fit) if each)
    files = sorted(each.resolve() for each in {*folder.glob("*"), *base.glob("*"), *named})
    states = [(str(f), f.stat().st_size, f.stat().st_ctime_ns) for f in files if f.is_file()]
    idle = (*OF_A_FILE, "model", "evalsets", "name", "batch_tokens")
    own = {key: getattr(settings, key) for key in settings_of(ScoreSettings) if key not in idle}
    return digest([states, own, __version__, transformers.__version__])[:32]


def _folder_of(name: str) -> Path:
    return Path(file_of(name, "config.json") or file_of(name, "adapter_config.json") or "").parent


def _training_facts(name: str) -> dict[str, Any]:
    file = file_of(name, TRAINING_FACTS) if name != UNNAMED else None
    try:
        return training_facts_today(dict(json.loads(Path(file).read_bytes()))) if file else {}
    except (ValueError, TypeError) as error:
        raise PrefdataError(f"{file} is not a JSON object. Mend it, or delete it.") from error


def _positions(model: Any) -> int:
    if not getattr(model.config, "position_biased_input", True):  # DeBERTa's are only relative.
        return _NO_LIMIT
    count = longest_input(model) or _NO_LIMIT
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)  # RoBERTa's positions start after it.
    return int(count if padding is None else count - padding - 1)


def _adapter_config(name: str) -> dict[str, Any]:
    file = find_adapter_config_file(name) if name != UNNAMED else None
    return dict(json.loads(Path(file).read_bytes())) if file else {}
