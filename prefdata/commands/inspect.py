"""`prefdata inspect`."""

import json
import sys
from dataclasses import dataclass

from prefdata.audit.findings.finding import KINDS, limits_in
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

FAILED = 3
# The advice repeats those that `prepare` needs whatever the method.
_AS_FOR_PREPARE = settings_of(TokenizeAndLimitSettings).keys() - {"tokenizer"}


@dataclass(frozen=True)
class Settings:
    """Find what a model would learn from pairs in place of quality, and the command that mends it.

    prefdata inspect pairs.jsonl
    prefdata inspect pairs.jsonl --tokenizer MODEL --eval-set test.jsonl --html bias.html
    prefdata inspect pairs.jsonl --fail-on junk,overlap,length=0.6 --markdown findings.md
    """

    COMMON = (
        *("column", "by", "eval_set", "filter", "tokenizer"),
        *("details", "html", "markdown", "json", "fail_on"),
    )

    selection: SelectSettings = included(group="selecting pairs")
    audit: InspectSettings = included()
    eval_set: tuple[str, ...] = setting(
        (), "count the prompts shared with this evaluation set; repeatable", metavar="INPUT"
    )
    details: bool = setting(False, "print the tables too")
    json: bool = setting(False, "print the figures as JSON")
    html: str | None = setting(None, "also write a self-contained page", metavar="FILE")
    markdown: str | None = setting(None, "also write the findings as Markdown", metavar="FILE")
    overwrite: bool = setting(False, "replace those files")
    fail_on: tuple[str, ...] = setting(
        (),
        f"exit with {FAILED} on a finding of these kinds: any, {', '.join(KINDS)}. With =LEVEL, "
        "only if the favoured side wins more often, or a larger share of the pairs has the fault",
        metavar="KIND[=LEVEL],...",
    )
    running: RunSettings = included(group="running")


def run(settings: Settings) -> int:
    chosen, tokenize = settings.selection, settings.audit.tokenize
    outputs = {"html": settings.html, "markdown": settings.markdown}
    require(
        any(outputs.values()) or not settings.overwrite, "--overwrite needs --html or --markdown."
    )
    require(
        not settings.html or settings.html != settings.markdown, "Give --markdown its own file."
    )
    require(
        chosen.exclude_match == "exact" or chosen.exclude_prompts or settings.eval_set,
        "--exclude-match needs --eval-set or --exclude-prompts.",
    )
    limits_in(settings.fail_on)

    from prefdata.audit.inspection import advised, inspect, prepared_folder
    from prefdata.documents.text import print_document
    from prefdata.formats.own_files import Output, claim_output
    from prefdata.sources.inputs import names_among

    data = names_among((chosen.reading.inputs, chosen.exclude_prompts, settings.eval_set))
    reads = (*data, *names_among((tokenize.tokenizer, tokenize.chat_template)))
    files = {
        form: claim_output(name, settings.overwrite, Output.PAGE, reads)
        for form, name in outputs.items()
        if name
    }
    is_bare = (
        set(changed_keys(chosen)) <= {"inputs", "exclude_match"} and len(chosen.reading.inputs) == 1
    )
    shards = prepared_folder(chosen.reading.inputs[0]) if is_bare else None
    with progress_display() as progress:
        audit = inspect(
            shards or chosen.pairs(vars(part_of(tokenize, TokenizeInFullSettings))),
            eval_sets=settings.eval_set,
            exclude_match=chosen.exclude_match,
            progress=progress,
            **vars(chosen.clean) | values_of(settings.audit) | vars(settings.running),
        )
    audit = advised(audit, _for_prepare(settings), str(tokenize.tokenizer or "MODEL"))
    audit = audit.details() if settings.details else audit
    for form, file in files.items():
        file.write_bytes(getattr(audit, form)().encode())
        print(printable(f"Wrote {outputs[form]}"), file=sys.stderr)
    if settings.json:
        print(json.dumps(audit.figures, indent=2))
    else:
        print_document(audit._document())
    failures = [f"{each['kind']}: {each['sentence']}" for each in audit.failures(settings.fail_on)]
    if settings.fail_on and not audit.figures["pairs"]:
        failures.append("no pair is usable")
    for failure in failures:
        print(printable(f"failed: {failure}"), file=sys.stderr)
    return FAILED if failures else 0


def _for_prepare(settings: Settings) -> list[str]:
    """The inputs, and the flags with which `prepare` would read and tokenize them alike."""
    known = settings_of(Settings)
    shared = {*settings_of(SelectSettings), *_AS_FOR_PREPARE}
    shared -= set() if settings.selection.exclude_prompts else {"exclude_match"}
    return spelled(
        [known[key] for key in changed_keys(settings) if key in shared], values_of(settings)
    )
