"""`prefdata evalset`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from prefdata.commands.curating import TOKENS, measure_setting, parsed_flag, with_measures
from prefdata.commands.judge import INTERRUPTED as INTERRUPTED
from prefdata.commands.judge import usage_lines
from prefdata.commands.reading import ReadSettings
from prefdata.commands.running import RunSettings
from prefdata.documents.blocks import count_line
from prefdata.documents.text import table_text
from prefdata.errors import require
from prefdata.layouts.options import ReadOptions, WordCounter
from prefdata.llm.server import Server
from prefdata.reasons import gloss
from prefdata.steps.settings import WordingFlags, measures_setting, seed_setting
from prefdata.support.settings import REQUIRED, included, listed, setting
from prefdata.support.terminal import printable, progress_display
from prefdata.table.conversation import Wording

_KINDS = (
    "`all` (every set that needs no language model), or any of these, joined by commas: plain, "
    "stratified, empty-prompt, random-prompt, length, sweep, satisfied, prompts, instructions; "
    "with a language model, quality and multi-length"
)


@dataclass(frozen=True)
class Settings:
    """Build evaluation sets that length cannot game.

    prefdata evalset all shards --out sets.parquet
    prefdata evalset stratified test.jsonl --on words,bold --out even.parquet
    """

    COMMON = ("out", "overwrite", "sample", "on", "column", "base_url", "model", "dry_run")

    kind: str = setting(REQUIRED, _KINDS, metavar="KIND", positional=True)
    word_counter: WordCounter | None = setting(
        None, "what a word is (default: as a folder was prepared, or else whitespace)"
    )
    reading: ReadSettings = included(group="reading")
    out: str = setting("", "the file to write (required)", metavar="FILE.parquet")
    overwrite: bool = setting(False, "replace that file")
    seed: int = seed_setting()
    sample: int | None = setting(None, "use only this many source pairs")
    filter: tuple[str, ...] = setting((), "keep rows for which this holds", metavar="SQL")
    weighted: bool = setting(False, "`stratified` keeps every row, with a weight")
    on: tuple[str, ...] = measures_setting()
    measure: tuple[str, ...] = measure_setting()
    tokenizer: str | None = setting(None, "for the measure `tokens`", metavar="NAME")
    reference: str | None = setting(
        None, "for `instructions`, a column of answers (default: output)", metavar="NAME"
    )
    wording: Wording | None = setting(None, "of the length instruction, with {N} and {direction}")
    wordings: WordingFlags = included()
    dry_run: bool = setting(False, "count the rewriter's calls and tokens, and make none")
    server: Server | None = included()
    running: RunSettings = included(group="running")


def run(settings: Settings) -> None:
    require(settings.out or settings.dry_run, "Name the file to write with --out FILE.parquet.")
    from prefdata.evalsets.build import evalset
    from prefdata.evalsets.sources import as_prepared

    reading, usual = settings.reading, ReadOptions.word_counter
    counter = settings.word_counter or as_prepared(reading.inputs, "word_counter", usual)
    pairs = replace(reading, options=replace(reading.options, word_counter=counter)).read()
    given = {parsed_flag(text)[0] for text in settings.measure}
    measures = [
        *(name for name in _stored_measures(reading.inputs) if name not in given),
        *settings.measure,
        *{TOKENS}.intersection(listed(settings.on)) - {*settings.measure},
    ]
    require(
        TOKENS in measures or not settings.tokenizer,
        "--tokenizer does nothing without --on tokens or --measure tokens.",
    )
    pairs = with_measures(pairs, measures, {"tokenizer": settings.tokenizer})
    for condition in settings.filter:
        pairs = pairs.filter(condition)
    sets = evalset(
        settings.kind,
        pairs,
        seed=settings.seed,
        sample=settings.sample,
        weighted=settings.weighted,
        on=settings.on,
        reference=settings.reference,
        wording=settings.wordings.instead_of(settings.wording),
        server=settings.server,
    )
    if settings.dry_run:
        print(table_text(usage_lines(sets.dry_run(), dry_run=True)))
        return
    with progress_display() as progress:
        account = sets.write(
            settings.out, overwrite=settings.overwrite, progress=progress, **vars(settings.running)
        )
    print(printable(f"{table_text(_account(account), left=(0, 2))}\n\nWrote {settings.out}"))


def _stored_measures(inputs: tuple[str, ...]) -> list[str]:
    """The user's own measures that the held-out pairs of all the inputs have."""
    from prefdata.evalsets.sources import prepared_among

    def before_the_split(recipe: list[dict[str, Any]]) -> list[str]:
        steps = takewhile(lambda step: step["step"] != "split", recipe)
        return [step["measure"] for step in steps if step["step"] == "measure"]

    found = [before_the_split(each["recipe"]) for each in prepared_among(inputs)]
    names = found[0] if found and len(found) == len(inputs) else []
    return [name for name in names if all(name in own for own in found)]


def _account(account: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    from prefdata.audit.account import movements

    if counts := account["counts"]:
        yield count_line("Rows in", counts[0]["in"])
        for step in counts:
            yield from movements(step)
        yield count_line("Pairs to make sets from", counts[-1]["out"])
        yield "", ""
    for kind, each in account["sets"].items():
        yield count_line(f"Rows of {kind}", each["rows"])
        for reason, count in each["skipped"].items():
            yield *count_line(f"  pairs skipped: {reason}", count), gloss(reason)
        for note, count in each["notes"].items():
            yield count_line(f"  {note.replace('_', ' ')}", count)
    if "usage" in account:
        yield from (("", ""), *usage_lines(account["usage"]))
