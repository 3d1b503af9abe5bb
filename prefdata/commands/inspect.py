"""`prefdata inspect`."""

import json
import sys
from dataclasses import dataclass

from prefdata.audit.settings import InspectSettings
from prefdata.commands.running import RunSettings
from prefdata.commands.selecting import SelectSettings
from prefdata.errors import require
from prefdata.steps.settings import (
    TokenizeAndLimitSettings,
    TokenizeInFullSettings,
)
from prefdata.support.flags import spelled
from prefdata.support.settings import (
    changed_keys,
    included,
    part_of,
    setting,
    settings_of,
    values_of,
)
from prefdata.support.terminal import printable, progress_display

# The advice repeats those that `prepare` needs whatever the method.
_AS_FOR_PREPARE = settings_of(TokenizeAndLimitSettings).keys() - {"tokenizer"}


@dataclass(frozen=True)
class Settings:
    """Measure length bias and faults in pairs, before training.

    prefdata inspect pairs.jsonl
    prefdata inspect pairs.jsonl --tokenizer MODEL --eval-set test.jsonl --html bias.html
    """

    COMMON = ("column", "by", "eval_set", "filter", "tokenizer", "max_length", "html", "json")

    selection: SelectSettings = included(group="selecting pairs")
    audit: InspectSettings = included()
    eval_set: tuple[str, ...] = setting(
        (), "count the prompts shared with this evaluation set; repeatable", metavar="INPUT"
    )
    json: bool = setting(False, "print the figures as JSON")
    html: str | None = setting(None, "also write a self-contained page", metavar="FILE")
    overwrite: bool = setting(False, "replace that page")
    running: RunSettings = included(group="running")


def run(settings: Settings) -> None:
    require(settings.html or not settings.overwrite, "--overwrite needs --html FILE. Add that.")

    require(
        settings.selection.exclude_match == "exact"
        or settings.selection.exclude_prompts
        or settings.eval_set,
        "--exclude-match needs --eval-set or --exclude-prompts.",
    )
    from prefdata.audit.advice import advise
    from prefdata.audit.inspection import inspect
    from prefdata.formats.own_files import Output, claim_output
    from prefdata.sources.inputs import names_among

    page, chosen, tokenize = None, settings.selection, settings.audit.tokenize
    if settings.html:
        data = names_among((chosen.reading.inputs, chosen.exclude_prompts, settings.eval_set))
        reads = (*data, *names_among((tokenize.tokenizer, tokenize.chat_template)))
        page = claim_output(settings.html, settings.overwrite, Output.PAGE, reads)
    with progress_display() as progress:
        inspection = inspect(
            chosen.pairs(vars(part_of(tokenize, TokenizeInFullSettings))),
            eval_sets=settings.eval_set,
            exclude_match=chosen.exclude_match,
            progress=progress,
            **vars(chosen.clean) | values_of(settings.audit) | vars(settings.running),
        )
    model = str(tokenize.tokenizer or "MODEL")
    inspection.figures["advice"] = advise(inspection.figures, _for_prepare(settings), model)
    if page:
        page.write_bytes(inspection.html().encode())
        print(printable(f"Wrote {settings.html}"), file=sys.stderr)
    print(json.dumps(inspection.figures, indent=2) if settings.json else inspection)


def _for_prepare(settings: Settings) -> list[str]:
    """The inputs, and the flags with which `prepare` would read and tokenize them alike."""
    known = settings_of(Settings)
    shared = {*settings_of(SelectSettings), *_AS_FOR_PREPARE}
    shared -= set() if settings.selection.exclude_prompts else {"exclude_match"}
    return spelled(
        [known[key] for key in changed_keys(settings) if key in shared], values_of(settings)
    )
