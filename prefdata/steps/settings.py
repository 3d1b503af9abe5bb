"""The settings of each step.

A field here is a keyword of the pipeline's method and of the function in `prefdata.transforms`, a
flag and recipe key of `prepare`, and an entry of the manifest. They stand apart from the steps so
that `--help` loads no heavy library.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Any, Literal

from prefdata.errors import require
from prefdata.support.settings import REQUIRED, CheckedChoices, listed, setting
from prefdata.table.conversation import DIRECTIONS, LENGTHS, WORDING, Wording
from prefdata.tokens.template import TEMPLATE_DATE, LoadedTokenizer, Reasoning

PromptMatch = Literal["exact", "ngrams"]
NearAction = Literal["drop", "group"]
MAX_MEASURES = 20


def seed_setting() -> Any:
    return setting(0, "seed of every random choice", key="seed")


def wording_setting() -> Any:
    return setting(WORDING, "the length instruction, with {N} and {direction}", key="wording")


def measures_setting() -> Any:
    return setting(
        (),
        "measures, as in words,bold,list_items (default: the words of the reply, of its reasoning "
        "and of its answer)",
        metavar="MEASURE,...",
    )


@dataclass(frozen=True)
class WordingFlags:
    """How a command line gives a wording for each direction."""

    wording_less: str | None = setting(None, "in place of --wording: for an upper limit, with {N}")
    wording_more: str | None = setting(None, "and for a lower limit")

    def instead_of(self, wording: Wording | None) -> Any:
        if self.wording_less is None and self.wording_more is None:
            return wording
        require(
            self.wording_less and self.wording_more and wording in (None, WORDING),
            "Pass both --wording-less and --wording-more, or else --wording alone.",
        )
        return {"less": self.wording_less, "more": self.wording_more}


@dataclass(frozen=True, kw_only=True)
class CleanSettings(CheckedChoices):
    keep_equal_scores: bool = setting(False, "keep pairs whose scores are equal")


@dataclass(frozen=True)
class SplitSettings(CheckedChoices):
    eval: float = setting(0.1, "share of prompts held out", key="eval_fraction")
    _: KW_ONLY
    sft: float = setting(0.0, "share of the rest kept for fine-tuning", key="sft_fraction")
    seed: int = seed_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, share in (("eval", self.eval), ("SFT", self.sft)):
            require(
                0 <= share < 1, f"The {name} fraction must be at least 0 and below 1, not {share}."
            )


@dataclass(frozen=True)
class CheckSettings(CheckedChoices):
    by: tuple[str, ...] | Sequence[str] = setting(
        REQUIRED,
        "drop training pairs whose label these scorers dispute. Each is a measure, or has the "
        "columns chosen_NAME and rejected_NAME",
        metavar="NAME,...",
    )
    _: KW_ONLY
    flip: bool = setting(False, "where all of them dispute a label, swap the sides instead")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.scorers, "Name a scorer to check the labels by.")

    @property
    def scorers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(listed(self.by)))


@dataclass(frozen=True, kw_only=True)
class BalanceSettings(CheckedChoices):
    on: tuple[str, ...] | Sequence[str] = measures_setting()
    seed: int = seed_setting()
    weighted: bool = setting(False, "give the pairs weights, in place of dropping some")
    max_gap: int | None = setting(
        None, "first drop pairs whose lengths differ by more, in the first length that is balanced"
    )
    within: str | None = setting(
        None, "balance each value of this column by itself, as in source or file", metavar="COLUMN"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(len(self.measures) <= MAX_MEASURES, f"Balance on {MAX_MEASURES} measures at most.")
        require((self.max_gap or 0) >= 0, f"The largest gap must be 0 or more, not {self.max_gap}.")

    @property
    def measures(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(listed(self.on))) or LENGTHS

    @property
    def capped_length(self) -> str:
        return next((name for name in self.measures if name in (*LENGTHS, "tokens")), "words")


@dataclass(frozen=True)
class SampleSettings(CheckedChoices):
    size: int | None = setting(None, "keep exactly this many pairs, drawn at random")
    _: KW_ONLY
    shares: Mapping[str, float] | None = setting(None, "for each value of the column `source`")
    repeat: bool = setting(False, "repeat the pairs of a source that is too small")
    seed: int = seed_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        size = self.size
        require(size is not None or self.shares, "Give a size, or the sources' shares, or both.")
        require(size is None or size >= 1, f"The size must be at least 1 pair, not {size}.")
        if self.shares is not None:
            values = list(self.shares.values())
            require(
                all(0 <= value < math.inf for value in values) and any(values),
                f"Shares must be 0 or more, and not all 0, unlike {values}.",
            )
            require(
                any(abs(sum(values) / whole - 1) < 0.011 for whole in (1, 100))
                or not any(value % 1 for value in values),
                f"The shares {values} add up to {sum(values):g}. Make that 1, or give whole "
                "numbers, as in 4 and 1.",
            )
            # A recipe records them as JSON, which knows no number of numpy's.
            object.__setattr__(self, "shares", {str(k): float(v) for k, v in self.shares.items()})


@dataclass(frozen=True)
class NearSettings(CheckedChoices):
    action: NearAction = setting(
        "drop", "drop: keep the first of them. group: keep all, on one side of the split"
    )
    _: KW_ONLY
    similarity: float = setting(0.8, "the share of their 5-character pieces that two prompts share")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            0.5 <= self.similarity <= 1, f"The similarity must be 0.5 to 1, not {self.similarity}."
        )


@dataclass(frozen=True, kw_only=True)
class RcbtSettings(CheckedChoices):
    draw: Literal["corpus", "near"] = setting("corpus", "how limits are drawn")
    arms: Literal["crossed", "published"] = setting(
        "crossed",
        "crossed: half of the rows swap replies between the two pairs, and a fourth pair keeps "
        "quality in view. published: exactly the paper's pairs",
    )
    weight: float = setting(1.0, "weight of rc_rejected pairs, the paper's λ")
    both: bool | None = setting(None, "add the fourth pair, rc_both (default: with crossed arms)")
    chosen_share: float = setting(1.0, "share of rows with an rc_chosen pair")
    rejected_share: float = setting(1.0, "share of rows with an rc_rejected pair")
    wording: Wording = wording_setting()
    seed: int = seed_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        shares = (self.chosen_share, self.rejected_share)
        require(0 < self.weight < math.inf, f"Rc-BT's weight must be above 0, not {self.weight}.")
        require(all(0 <= share <= 1 for share in shares), "Rc-BT's shares run from 0 to 1.")
        require(any(shares), "Both of Rc-BT's shares are 0. Raise one, or leave Rc-BT out.")
        check_wording(self.wording)

    @property
    def adds_both(self) -> bool:
        return self.arms == "crossed" if self.both is None else self.both


@dataclass(frozen=True, kw_only=True)
class LiftSettings(CheckedChoices):
    plus: bool = setting(False, 'LIFT with "or more" limits as well')
    subset: Literal["all", "part1", "part2", "reverse", "noreverse", "empty"] = setting(
        "all", "which of LIFT's pairs to add"
    )
    min_gap: int = setting(10, "skip pairs fewer words apart")
    margin: int = setting(10, "words by which both sides meet part 1's limit")
    wording: Wording = wording_setting()
    seed: int = seed_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        gap, margin = self.min_gap, self.margin
        require(gap >= 1, f"LIFT's smallest gap must be at least 1 word, not {gap}.")
        require(0 <= margin <= 10**6, f"LIFT's margin must be 0 to 1,000,000 words, not {margin}.")
        check_wording(self.wording)


@dataclass(frozen=True)
class TokenizerSettings(CheckedChoices):
    """What to load. The manifest describes what was loaded, in place of these."""

    tokenizer: str | PathLike[str] | LoadedTokenizer = setting(
        REQUIRED, "a Hub model or a folder", metavar="NAME"
    )
    _: KW_ONLY
    chat_template: str | PathLike[str] | None = setting(
        None, "a Jinja file; `plain`; or `none`, to take text as it is", metavar="FILE"
    )
    chat_template_kwargs: str | Mapping[str, Any] | None = setting(
        None, "variables for the template; a row's own column of them wins", metavar="JSON"
    )
    reasoning: Reasoning = setting(
        "auto",
        "auto: as the template has it, unless that loses it. keep: always in the template's own "
        "form. drop: leave it out. template: whatever the template does",
    )
    template_date: str = setting(TEMPLATE_DATE, "the date that a template is told", metavar="DATE")
    fastokens: bool = setting(True, "use fastokens where it agrees with `tokenizers`")


@dataclass(frozen=True, kw_only=True)
class TokenizeSettings(CheckedChoices):
    allow_control_tokens: bool = setting(
        False, "keep text with special tokens, rendered on purpose"
    )


@dataclass(frozen=True, kw_only=True)
class PoetSettings(CheckedChoices):
    eos: Literal["keep", "drop"] = setting(
        "keep", "drop: first remove the template's ending from both sides"
    )
    keep: float = setting(1.0, "share of the shorter side's length to score")
    within: Literal["answer", "response"] = setting(
        "answer", "answer: leave any reasoning whole. response: cut through it, as published"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        keep = self.keep
        require(0 < keep <= 1, f"POET's keep fraction must be above 0 and at most 1, not {keep}.")


@dataclass(frozen=True, kw_only=True)
class LimitSettings(CheckedChoices):
    max_length: int = setting(2048, "most tokens in prompt and response, after POET's cut")
    truncate: bool = setting(False, "cut longer responses instead of dropping the pair")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_length("maximum length", self.max_length)


@dataclass(frozen=True)
class PackSettings(CheckedChoices):
    length: int | None = setting(
        None, "most tokens in a pack (default: 4096, or twice the maximum length if that is more)"
    )
    _: KW_ONLY
    seed: int = seed_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length is not None:
            _check_length("pack length", self.length)


@dataclass(frozen=True)
class TokenizeAndLimitSettings(TokenizeSettings, LimitSettings, TokenizerSettings):
    """A pipeline's `tokenize` takes the length limit too, and applies it after POET."""


@dataclass(frozen=True)
class TokenizeInFullSettings(TokenizeSettings, TokenizerSettings):
    """With no limit on the length."""


def check_wording(wording: Wording) -> None:
    if isinstance(wording, str):
        require(
            "{N}" in wording and "{direction}" in wording,
            f"The wording {wording!r} needs both {{N}} and {{direction}}, as in {WORDING!r}. "
            "Or give a text for each direction, with --wording-less and --wording-more.",
        )
        return
    require(
        isinstance(wording, Mapping)
        and wording.keys() == set(DIRECTIONS)
        and all(isinstance(text, str) and "{N}" in text for text in wording.values()),
        f"The wording {wording!r} needs a text with {{N}} for each of `less` and `more`.",
    )
    require(
        wording["less"] != wording["more"] or "{direction}" in wording["less"],
        "The wordings for `less` and `more` are the same, so no model could tell them apart.",
    )


def _check_length(name: str, tokens: int) -> None:
    require(2 <= tokens <= 10**9, f"The {name} must be 2 to 1,000,000,000 tokens, not {tokens}.")
