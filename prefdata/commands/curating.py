"""The flags that mix inputs and define measures, for the commands that share them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from prefdata.commands.reading import ReadSettings
from prefdata.errors import PrefdataError, require
from prefdata.steps.settings import SampleSettings, seed_setting
from prefdata.support.settings import like, listed, setting

if TYPE_CHECKING:
    from prefdata.pipeline import Pairs

TOKENS = "tokens"


def measure_setting(group: str | None = None) -> Any:
    return setting(
        (),
        "a measure of your own: NAME=opens:TEXT, ends:TEXT or has:TEXT; NAME=SQL of a reply's "
        "`text`; NAME=COLUMN,COLUMN; or NAME, for the "
        "columns chosen_NAME and rejected_NAME. `tokens` counts with --tokenizer. Repeatable",
        metavar="NAME[=...]",
        group=group,
    )


def parsed_flag(text: str) -> tuple[str, str | list[str] | None]:
    """The name and the definition in one `--measure`."""
    name, has_definition, definition = (part.strip() for part in text.partition("="))
    columns = [part.strip() for part in definition.split(",")]
    # In SQL, a comma is within brackets or quotes.
    if len(columns) == 2 and not re.search(r"[('$]|^(has|opens|ends):", definition):
        return name, columns
    return name, definition if has_definition else None


def with_measures(pairs: "Pairs", given: Sequence[str], tokenizing: Mapping[str, Any]) -> "Pairs":
    """`tokenizing` has the keywords of `count_tokens`."""
    for text in given:
        if text == TOKENS:
            require(tokenizing["tokenizer"], "The measure `tokens` needs --tokenizer NAME.")
            pairs = pairs.count_tokens(**tokenizing)
        else:
            pairs = pairs.measure(*parsed_flag(text))
    return pairs


@dataclass(frozen=True)
class MixSettings:
    shares: tuple[str | float, ...] = setting(
        (),
        "mix the inputs in these shares, as in 0.8,0.2; or give the values of the column `source` "
        "theirs, as in chat=0.8,code=0.2",
        metavar="X,...",
    )
    source_names: tuple[str, ...] = setting(
        (), "mix the inputs, and name each in the column `source`", metavar="NAME,..."
    )
    size: int | None = like(SampleSettings, "size")
    repeat: bool = like(SampleSettings, "repeat")
    seed: int = seed_setting()

    def read(self, reading: ReadSettings, measured: Callable[["Pairs"], "Pairs"]) -> "Pairs":
        """`measured` adds to each source the measures by which its replies are paired."""
        from prefdata.mixes import mix

        names, inputs, shares = listed(self.source_names), reading.inputs, self._shares()
        for own in (list(inputs), [PurePath(each).name for each in inputs]):
            if not names and isinstance(shares, dict) and sorted(shares) == sorted(own):
                names = own
        if not (inputs and (names or isinstance(shares, list))):
            return measured(reading.read())
        parts = [measured(replace(reading, inputs=(each,)).read()) for each in inputs]
        require(
            not names or len(set(names)) == len(names) == len(inputs),
            f"Give --source-names a different name for each of the {len(inputs)} inputs.",
        )
        return mix(dict(zip(names, parts, strict=True)) if names else parts)

    def sampled(self, pairs: "Pairs") -> "Pairs":
        from prefdata.mixes import shares_by_source

        if self.size is None and not self.shares:
            require(not self.repeat, "--repeat does nothing without --shares or --size.")
            return pairs
        shares = shares_by_source(pairs, self._shares())
        return pairs.sample(self.size, shares=shares, repeat=self.repeat, seed=self.seed)

    def _shares(self) -> list[float] | dict[str, float] | None:
        items = [item.rpartition("=") for item in listed(self.shares)]
        try:
            named = [(name.strip(), _share(share.strip())) for name, _, share in items]
        except ValueError as error:
            raise PrefdataError(f"--shares takes numbers, as in 0.8,0.2: {error}.") from None
        if not any(name for name, _ in named):
            return [share for _, share in named] or None
        require(
            len({name for name, _ in named if name}) == len(named),
            "In --shares, give every share its own source's name, or give none a name.",
        )
        return dict(named)


def _share(text: str) -> float:
    return float(text.removesuffix("%")) / 100 if text.endswith("%") else float(text)
