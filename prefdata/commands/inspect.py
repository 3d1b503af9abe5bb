"""`prefdata inspect`."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from prefdata.commands.curating import (
    TOKENS,
    MixSettings,
    measure_setting,
    weight_setting,
    with_measures,
)
from prefdata.commands.reading import ReadSettings
from prefdata.commands.running import RunSettings
from prefdata.errors import require
from prefdata.steps.settings import (
    CleanSettings,
    LimitSettings,
    PoetSettings,
    TokenizerSettings,
    TokenizeSettings,
)
from prefdata.support.settings import (
    changed_keys,
    included,
    like,
    setting,
    settings_of,
    spelled,
    values_of,
)
from prefdata.support.terminal import printable, progress_display
from prefdata.tokens.template import Reasoning

if TYPE_CHECKING:
    from prefdata.pipeline import Pairs

_TOKENS = "tokens, the length limit and POET"
# Keywords of `inspect` too. The advice repeats those that `prepare` needs whatever the method.
_AS_FOR_PREPARE = (
    *("keep_equal_scores", "chat_template", "chat_template_kwargs", "reasoning", "max_length"),
    "allow_control_tokens",
)
_PASSED_ON = (*_AS_FOR_PREPARE, "by", "on", "tokenizer", "poet_eos", "poet_within")


@dataclass(frozen=True)
class Settings:
    """Measure length bias and faults in pairs, before training."""

    reading: ReadSettings = included(group="reading")
    by: tuple[str, ...] = setting(
        (), "group by this column; repeatable (default: file and source)", metavar="COLUMN"
    )
    measure: tuple[str, ...] = measure_setting()
    on: tuple[str, ...] = setting(
        (), "fit the labels on these measures (default: all but tokens)", metavar="MEASURE,..."
    )
    weight: str | None = weight_setting()
    mix: MixSettings = included(group="mixing")
    eval_set: tuple[str, ...] = setting(
        (), "count the prompts shared with this evaluation set; repeatable", metavar="INPUT"
    )
    keep_equal_scores: bool = like(CleanSettings, "keep_equal_scores")
    json: bool = setting(False, "print the figures as JSON")
    html: str | None = setting(None, "also write a self-contained page", metavar="FILE")
    overwrite: bool = setting(False, "replace that page")
    running: RunSettings = included(group="running")

    tokenizer: str | None = setting(None, "a Hub model or a folder", group=_TOKENS, metavar="NAME")
    chat_template: str | None = like(TokenizerSettings, "chat_template", group=_TOKENS)
    chat_template_kwargs: str | Mapping[str, Any] | None = like(
        TokenizerSettings, "chat_template_kwargs", group=_TOKENS
    )
    reasoning: Reasoning = like(TokenizerSettings, "reasoning", group=_TOKENS)
    max_length: int = like(LimitSettings, "max_length", group=_TOKENS)
    poet_eos: Literal["keep", "drop"] = like(PoetSettings, "eos", group=_TOKENS)
    poet_within: Literal["answer", "response"] = like(PoetSettings, "within", group=_TOKENS)
    allow_control_tokens: bool = like(TokenizeSettings, "allow_control_tokens", group=_TOKENS)


def run(settings: Settings) -> None:
    require(settings.html or not settings.overwrite, "--overwrite needs --html FILE. Add that.")

    from prefdata.audit.advice import advise
    from prefdata.audit.inspection import inspect
    from prefdata.formats.own_files import Output, claim_output
    from prefdata.sources.inputs import names_among

    page = None
    if settings.html:
        data = names_among((settings.reading.inputs, settings.eval_set))
        reads = (*data, settings.tokenizer, settings.chat_template)
        page = claim_output(settings.html, settings.overwrite, Output.PAGE, reads)
    with progress_display() as progress:
        passed_on = {key: getattr(settings, key) for key in _PASSED_ON} | vars(settings.running)
        inspection = inspect(
            _pairs(settings), eval_sets=settings.eval_set, progress=progress, **passed_on
        )
    model = settings.tokenizer or "MODEL"
    inspection.figures["advice"] = advise(inspection.figures, _for_prepare(settings), model)
    if page:
        page.write_bytes(inspection.html().encode())
        print(printable(f"Wrote {settings.html}"), file=sys.stderr)
    print(json.dumps(inspection.figures, indent=2) if settings.json else inspection)


def _pairs(settings: Settings) -> "Pairs":
    require(
        settings.tokenizer or TOKENS not in settings.measure,
        "The measure `tokens` needs --tokenizer NAME.",
    )
    own = [each for each in settings.measure if each != TOKENS]  # `inspect` counts those itself.
    pairs = with_measures(settings.mix.read(settings.reading), own, {})
    if settings.mix.size or settings.mix.shares or settings.weight:  # In the order of `prepare`.
        pairs = pairs.clean(keep_equal_scores=settings.keep_equal_scores).dedup()
    return settings.mix.sampled(pairs.weight(settings.weight) if settings.weight else pairs)


def _for_prepare(settings: Settings) -> list[str]:
    """The inputs, and the flags with which `prepare` would read and tokenize them alike."""
    known = settings_of(Settings)
    shared = (*settings_of(ReadSettings), *settings_of(MixSettings), *_AS_FOR_PREPARE)
    shared += ("measure", "weight")
    return spelled(
        [known[key] for key in changed_keys(settings) if key in shared], values_of(settings)
    )
