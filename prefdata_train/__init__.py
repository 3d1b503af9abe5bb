"""Train policies and reward models on prefdata's shards, with DeepSpeed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prefdata_train.api import compare, fit, generate, run, score
    from prefdata_train.inference.loading import load_reward_model
    from prefdata_train.inference.reward_model import RewardModel
    from prefdata_train.objectives import Objective, Side

__all__ = [
    "Objective",
    "RewardModel",
    "Side",
    "compare",
    "fit",
    "generate",
    "load_reward_model",
    "run",
    "score",
]

# Imported on use, so that `--help` needs no torch.
_HOMES = {
    **dict.fromkeys(("compare", "fit", "generate", "run", "score"), "api"),
    "RewardModel": "inference.reward_model",
    "Objective": "objectives",
    "Side": "objectives",
    "load_reward_model": "inference.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'prefdata_train' has no attribute {name!r}")
    return getattr(import_module(f"prefdata_train.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
