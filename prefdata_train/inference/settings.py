"""The settings of `score` and `generate`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from prefdata.commands.reading import ReadFlags
from prefdata.errors import require
from prefdata.support.settings import changed_keys, flag, included, setting
from prefdata.tokens.template import TEMPLATE_DATE, Reasoning

UNNAMED = "loaded model"  # The name of one that came from no folder or repository.
# The settings of `score` that a `RewardModel` has no use for.
OF_A_FILE = (
    *("out", "overwrite", "set", "reference", "implicit"),
    *("prefixes", "prefix_tokens", "save_length_fit"),
)


class Loaded(NamedTuple):
    """What Python was given in place of the names in the settings."""

    model: Any = None
    tokenizer: Any = None
    reference: Any = None
    team: Any = None  # The other processes of a launcher, for the first.


@dataclass(frozen=True)
class ModelSettings:
    model: str = setting("", "a Hub model or a folder", metavar="MODEL", positional=True)
    evalsets: tuple[str, ...] = setting(
        (), "evaluation sets, or files of pairs or prompts", metavar="EVALSET", positional=True
    )
    out: str = setting("", "a .parquet, .jsonl or .json file (required)", metavar="FILE")
    overwrite: bool = setting(False, "replace that file")
    name: str | None = setting(None, "of the model in reports (default: MODEL)", metavar="NAME")
    set: tuple[str, ...] = setting((), "use only this set's rows; repeatable", metavar="KIND")
    chat_template: str | None = setting(
        None, "a Jinja file; `plain`; `none`; or `pair`, for a cross-encoder", metavar="FILE"
    )
    chat_template_kwargs: str | Mapping[str, Any] | None = setting(
        None, "variables for the template (default: as MODEL was trained)", metavar="JSON"
    )
    reasoning: Reasoning | None = setting(
        None, "as in `prefdata prepare` (default: as MODEL was trained, or else auto)"
    )
    template_date: str = setting(TEMPLATE_DATE, "the date that a template is told", metavar="DATE")
    allow_control_tokens: bool = setting(False, "keep rows whose text holds special tokens")
    max_length: int | None = setting(
        None, "tokens in prompt and reply (default: as many as the model reads)"
    )
    precision: Literal["fp32", "bf16"] = setting("fp32", "bf16 rounds differently in each batch")
    trust_remote_code: bool = setting(False, "run Python code that comes with the model")

    def __post_init__(self) -> None:
        require(self.max_length is None or self.max_length > 1, "--max-length must be 2 or more.")

    def require_files(self) -> None:
        """A command needs them, where Python has objects."""
        require(self.model and self.evalsets, "Name a model, and then an evaluation set.")
        require(self.out, "Name the file to write with --out.")

    @property
    def reads(self) -> list[str | None]:
        return [self.model, *self.evalsets, self.chat_template]

    @property
    def shown_name(self) -> str:
        """A run's model is known by its run."""
        path = PurePath(self.model)
        return self.name or str(path.parent if path.name == "model" and path.parent.name else path)


@dataclass(frozen=True)
class ScoreSettings(ModelSettings):
    evalsets: tuple[str, ...] = setting(
        (),
        "evaluation sets, or files of pairs, candidates or generations",
        metavar="EVALSET",
        positional=True,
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
    truncate: bool = setting(False, "cut what is too long instead of skipping it, and count that")
    batch_tokens: int = setting(2048, "tokens in a forward pass")
    save_length_fit: str | None = setting(
        None, "also save what these scores owe to length alone", metavar="FILE.json"
    )
    length_fit: str | None = setting(None, "take that off each score", metavar="FILE.json")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not (self.length_fit and (self.prefixes or self.save_length_fit)),
            "--length-fit cannot go with --prefixes or --save-length-fit. Leave one out.",
        )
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


@dataclass(frozen=True)
class ScoreCommand(ScoreSettings):
    """Score sets, pairs or candidates with a reward model, or with a policy and its reference.

    prefdata-train score run/model sets.parquet --out scores.parquet
    prefdata-train score run/model sets.parquet --reference MODEL --out scores.parquet
    prefdata-train score REWARD_MODEL samples.jsonl --add rm --out scored.jsonl
    """

    COMMON = ("out", "overwrite", "add", "name", "set", "reference", "max_length", "precision")

    add: str | None = setting(
        None, "write pairs or candidates back, with their scores under this name", metavar="NAME"
    )
    reading: ReadFlags = included(group="reading pairs or candidates")

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in {*changed_keys(self)}.intersection(OF_A_FILE) - {"out", "overwrite"}:
            require(not self.add, f"{flag(key)} cannot go with --add. Leave one out.")


@dataclass(frozen=True)
class GenerateSettings(ModelSettings):
    """Have a policy answer an evaluation set's prompts; run it again to resume.

    prefdata-train generate run/model prompts.parquet --out replies.jsonl
    prefdata-train generate MODEL prompts.parquet --temperature 0 --out before.jsonl
    """

    COMMON = (
        "out",
        "overwrite",
        "name",
        "max_new_tokens",
        "temperature",
        "batch_size",
        "precision",
    )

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
