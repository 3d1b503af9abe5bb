"""Which class of transformers loads a checkpoint, and which of its parts read text."""

import functools
from typing import Any, cast

import transformers
from torch.nn import Linear
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from prefdata.errors import require

# Formats that transformers can turn back into weights to train, with no further library.
_DEQUANTISERS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
_ROUTERS = {"gate", "router", "shared_expert_gate"}


def loader_for(config: Any, *, reward: bool, text_only: bool = False) -> Any:
    """An auto class, for a language model or for a classifier on it.

    Some multimodal families also have a class for their text alone, which would lose the rest.
    """
    family: Any = type(config)
    is_multimodal = family in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not reward:
        of_text = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
        is_causal = not is_multimodal or (
            of_text and (text_only or of_text in (config.architectures or ()))
        )
        return (
            transformers.AutoModelForCausalLM
            if is_causal
            else transformers.AutoModelForImageTextToText
        )
    if family not in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        for models in (
            modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
            modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
        ):
            if family in models:
                return _Classifiers(_classifier_like(cast(Any, models[family]), family))
    return transformers.AutoModelForSequenceClassification


class _Classifiers:
    """Stands in for an auto class, without changing transformers' own tables."""

    def __init__(self, model_class: Any) -> None:
        self.from_pretrained, self._class = model_class.from_pretrained, model_class

    def from_config(self, config: Any, trust_remote_code: bool = False, **options: Any) -> Any:
        return self._class._from_config(config, **options)


@functools.cache
def _classifier_like(language_model: Any, family: Any) -> Any:
    """The class that transformers would write for this family: its body, and a linear score."""
    base = next(
        each for each in language_model.__mro__ if each.__name__.endswith("PreTrainedModel")
    )
    name = base.__name__.removesuffix("PreTrainedModel") + "ForSequenceClassification"
    require(
        base.base_model_prefix,
        f"transformers has no classifier for {family.model_type}, and we cannot add one. Choose "
        "another model to make a reward model of.",
    )
    traits = {
        "base_model_prefix": base.base_model_prefix,
        "config_class": family,  # The base may be shared with a multimodal sibling.
        "__module__": language_model.__module__,
    }
    return type(name, (GenericForSequenceClassification, base), traits)


def quantisation_of(config: Any) -> str | None:
    for part in (config, config.get_text_config()):
        if quantised := getattr(part, "quantization_config", None):
            unnamed = "bitsandbytes" if "load_in_8bit" in quantised else "an unnamed method"
            return str(quantised.get("quant_method") or unnamed)
    return None


def dequantising(config: Any) -> dict[str, Any]:
    """What `from_pretrained` needs to give a quantised checkpoint's weights as plain numbers."""
    name = _DEQUANTISERS.get(quantisation_of(config) or "")
    return {"quantization_config": getattr(transformers, name)(dequantize=True)} if name else {}


def other_senses(model: Any) -> list[str]:
    """The modules that no text passes through, such as a vision tower and its projector."""
    if model.config.get_text_config() is model.config:
        return []
    heads = (model.get_output_embeddings(), getattr(model, "score", None))
    textual = {part for root in (model.get_decoder(), *heads) if root for part in root.modules()}
    return [name for name, module in model.named_modules() if textual.isdisjoint(module.modules())]


def linear_layers(model: Any) -> set[str]:
    """All but the head and the routers. Adapting those would shift the load between experts."""
    heads = (model.get_output_embeddings(), getattr(model, "score", None))
    return {
        name
        for name, module in model.named_modules()
        if isinstance(module, Linear | Conv1D) and module not in heads
        if _ROUTERS.isdisjoint(name.split("."))
    }
