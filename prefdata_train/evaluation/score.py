"""Score evaluation sets with a reward model, or with a policy and its reference."""

import argparse
import json
from dataclasses import dataclass
from typing import Literal

from prefdata.errors import import_extra, require
from prefdata.settings import add_flags, load, setting
from prefdata_train.evaluation.common import ModelSettings


@dataclass(frozen=True)
class ScoreSettings(ModelSettings):
    evalsets: tuple[str, ...] = setting(
        (), "evaluation sets, or files of generations", metavar="EVALSET", positional=True
    )
    reference: str | None = setting(
        None, "MODEL is a policy: score its log-ratio to this one", metavar="NAME"
    )
    implicit: Literal["log-ratio", "mean-log-ratio", "mean-logp"] | None = setting(
        None, "a policy's reward (default: as MODEL was trained, or else log-ratio)"
    )
    prefixes: bool = setting(False, "also score the replies' first tokens, and POET's cut")
    prefix_tokens: str = setting("8,16,32,64,128,256,512", "how many", metavar="N,N,...")
    ending: Literal["keep", "drop"] | None = setting(
        None, "the template's ending (default: as MODEL was trained, or else keep)"
    )
    batch_tokens: int = setting(2048, "tokens in a forward pass")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.batch_tokens > 0, "--batch-tokens must be 1 or more.")
        require(
            all(part.strip().isdecimal() and int(part) for part in self.prefix_tokens.split(",")),
            "Write --prefix-tokens as numbers above 0 with commas between, as in 16,64,256.",
        )
        require(
            self.prefixes or self.prefix_tokens == ScoreSettings.prefix_tokens,
            "--prefix-tokens does nothing without --prefixes. Add that.",
        )

    @property
    def prefix_lengths(self) -> list[int]:
        return sorted({int(part) for part in self.prefix_tokens.split(",")}) * self.prefixes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ScoreSettings, recipe=False)


def run(arguments: argparse.Namespace) -> None:
    settings = load(ScoreSettings, arguments, "score")
    import_extra("torch", "train")
    from prefdata_train.evaluation.scoring import score

    print(json.dumps(score(settings), indent=1))
