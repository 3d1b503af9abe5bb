"""The flags that decide which pairs there are. `inspect` and `prepare` share them all."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prefdata.commands.curating import (
    TOKENS,
    MixSettings,
    measure_setting,
    parsed_flag,
    with_measures,
)
from prefdata.commands.reading import ReadSettings
from prefdata.errors import require
from prefdata.steps.settings import CleanSettings, NearAction, NearSettings, PromptMatch
from prefdata.support.settings import included, like, setting

if TYPE_CHECKING:
    from prefdata.pipeline import Pairs


@dataclass(frozen=True)
class SelectSettings:
    reading: ReadSettings = included(group="reading")
    clean: CleanSettings = included()
    map: tuple[str, ...] = setting((), "set a column, as in 'LOWER(topic) AS topic'", metavar="SQL")
    remove: tuple[str, ...] = setting(
        (), "take a stock opener or closer out of the replies", metavar="opens:TEXT|ends:TEXT"
    )
    measure: tuple[str, ...] = measure_setting()
    filter: tuple[str, ...] = setting(
        (), "keep pairs for which this holds, as in 'chosen_words < 120'", metavar="SQL"
    )
    exclude_prompts: tuple[str, ...] = setting(
        (), "drop pairs whose question is in this test set", metavar="INPUT[:split=NAME]"
    )
    exclude_match: PromptMatch = setting(
        "exact", "ngrams: a prompt that holds most of a test prompt counts too"
    )
    near_duplicates: NearAction | None = setting(
        None,
        "of prompts that are nearly the same, keep the first; or keep all on one side of the split",
    )
    near_similarity: float = like(NearSettings, "similarity")
    weight: str | None = setting(
        None, "each pair's weight in the loss: a column, or SQL", metavar="SQL"
    )
    mix: MixSettings = included(group="mixing")

    def __post_init__(self) -> None:
        require(
            self.near_duplicates or self.near_similarity == NearSettings.similarity,
            "--near-similarity needs --near-duplicates.",
        )

    @property
    def measures(self) -> tuple[str, ...]:
        is_implied = TOKENS in self.reading.options.pairing_measures and TOKENS not in self.measure
        return (*self.measure, TOKENS) if is_implied else self.measure

    def pairs(self, tokenizing: Mapping[str, Any]) -> "Pairs":
        """`tokenizing` has the keywords of `count_tokens`."""
        options, measures = self.reading.options, self.measures
        names = [parsed_flag(text)[0] for text in measures]
        needed = (n + 1 for n, name in enumerate(names) if name in options.pairing_measures)
        first = max(needed, default=0)
        pairs = self.mix.read(
            self.reading.for_template(tokenizing["chat_template"]),
            lambda each: with_measures(each, measures[:first], tokenizing),
        )
        for expression in self.map:
            pairs = pairs.map(expression)
        for phrase in self.remove:
            pairs = pairs.remove(phrase)
        pairs = with_measures(pairs, measures[first:], tokenizing)
        for condition in self.filter:
            pairs = pairs.filter(condition)
        pairs = pairs.clean(**vars(self.clean)).dedup()
        if self.exclude_prompts:
            pairs = pairs.exclude_prompts(*self.exclude_prompts, match=self.exclude_match)
        if self.near_duplicates:
            pairs = pairs.near_duplicates(self.near_duplicates, similarity=self.near_similarity)
        if self.weight:
            pairs = pairs.weight(self.weight)
        return self.mix.sampled(pairs)
