"""Have a policy answer an evaluation set's prompts; run it again to resume."""

import argparse
import json
import math
from dataclasses import dataclass

from prefdata.errors import import_extra, require
from prefdata.settings import add_flags, load, setting
from prefdata_train.evaluation.common import ModelSettings


@dataclass(frozen=True)
class GenerateSettings(ModelSettings):
    out: str = setting(
        "", "a .jsonl or .parquet file, or .json for AlpacaEval (required)", metavar="FILE"
    )
    max_new_tokens: int = setting(1024, "in a reply")
    temperature: float = setting(0.7, "0 always takes the likeliest token")
    top_p: float = setting(1.0, "sample from the likeliest tokens that hold this share")
    seed: int = setting(0, "of the sampling")
    batch_size: int = setting(16, "prompts at once")

    def __post_init__(self) -> None:
        super().__post_init__()
        require("://" not in self.out, f"--out {self.out} is remote. Name a file on a disk.")
        require(self.chat_template != "pair", "--chat-template pair is for reward models alone.")
        require(self.max_new_tokens > 0, "--max-new-tokens must be 1 or more.")
        require(self.batch_size > 0, "--batch-size must be 1 or more.")
        require(0 <= self.temperature < math.inf, "--temperature must be 0 or more.")
        require(0 < self.top_p <= 1, "--top-p must be above 0, and at most 1.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, GenerateSettings, recipe=False)


def run(arguments: argparse.Namespace) -> None:
    settings = load(GenerateSettings, arguments, "generate")
    import_extra("torch", "train")
    from prefdata_train.evaluation.generating import generate

    print(json.dumps(generate(settings), indent=1))
