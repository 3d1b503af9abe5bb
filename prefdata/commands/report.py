"""`prefdata report`."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefdata.commands.curating import TOKENS, measure_setting, parsed_flag, with_measures
from prefdata.commands.reading import ReadFlags
from prefdata.documents.text import print_document
from prefdata.errors import require
from prefdata.reports.settings import DecisionSettings
from prefdata.support.settings import included, setting

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """Say whether models learned quality or length, from their scores, generations and verdicts.

    prefdata report scores.parquet
    prefdata report before.jsonl after.jsonl run --html report.html
    """

    COMMON = ("json", "html", "overwrite", "decide", "on", "measure", "column")

    files: tuple[str, ...] = setting(
        (),
        "pairs with scores, generations, verdicts or a run's folder; NAME=FILE names the model. "
        "Others are compared with the first",
        metavar="FILE",
        positional=True,
    )
    json: bool = setting(False, "print JSON instead of tables")
    html: str | None = setting(None, "also write one self-contained page", metavar="FILE")
    overwrite: bool = setting(False, "replace that page")
    seed: int = setting(0, "of the resamples")
    on: str | None = setting(
        None,
        "the only styles to show, and the one measure of length (default: all)",
        metavar="MEASURE,...",
    )
    measure: tuple[str, ...] = measure_setting()
    tokenizer: str | None = setting(None, "for --measure tokens", metavar="NAME")
    deciding: DecisionSettings = included(group="deciding")
    reading: ReadFlags | None = included(group="reading pairs that have their scores beside them")


def run(settings: Settings) -> None:
    require(settings.files, "Name a file of scores, generations or verdicts, or a run's folder.")

    require(
        "tokens" in settings.measure or not settings.tokenizer,
        "--tokenizer does nothing without --measure tokens. Add that.",
    )

    from prefdata.formats.own_files import Output, claim_output
    from prefdata.reports.result import report_document

    files, page = list(map(_named, settings.files)), None
    if settings.html:
        reads = [file if isinstance(file, str) else min(file.values()) for file in files]
        page = claim_output(settings.html, settings.overwrite, Output.PAGE, reads)
    figures = figures_of(settings)
    if page:
        page.write_bytes(figures.html().encode())
        logger.info("Wrote %s", settings.html)
    if settings.json:
        print(json.dumps(figures, indent=1, allow_nan=False))
    else:
        print_document(report_document(figures))


def figures_of(settings: Settings) -> Any:
    from prefdata.reports.build import report

    files = list(map(_named, settings.files))
    if settings.measure or settings.reading:
        measured = [_measured(file, settings) for file in files]
        require(
            any(each is not None for each in measured),
            "--measure is for generations, and for scores that stand beside their pairs' text. "
            "For scores of an evaluation set, give it to `prefdata evalset`, and they carry it."
            if settings.measure
            else "The flags for reading are for scores that stand beside their pairs' text.",
        )
        files = [file if own is None else own for file, own in zip(files, measured, strict=True)]
    return report(*files, seed=settings.seed, on=settings.on, **vars(settings.deciding))


def _measured(file: str | dict[str, str], settings: Settings) -> Any:
    """None for a file whose results have no text beside them."""
    from prefdata.formats.results import read_results
    from prefdata.pipeline import read
    from prefdata.reports.plain_scores import holds_plain_scores
    from prefdata.reports.reply_styles import with_reply_measures, with_reply_tokens
    from prefdata.sources.peek import first_record

    name, path = (None, file) if isinstance(file, str) else min(file.items())
    record, flags = first_record(path), settings.reading
    is_pairs = flags and Path(path).is_file() and not record.keys() & {"key", "output", "step"}
    if is_pairs or holds_plain_scores(record, has_sets=False):
        pairs = flags.pairs_in(path, pairing="all") if flags else read(path, pairing="all")
        pairs = with_measures(pairs, settings.measure, {"tokenizer": settings.tokenizer})
        has_names = record.keys() & {"model", "scored_by"}
        return pairs if has_names and not name else {name or Path(path).stem: pairs}
    if not (
        settings.measure
        and "output" in record
        and (results := read_results(path)).kind == "generations"
    ):
        return None
    own = [text for text in settings.measure if text != TOKENS]
    table = with_reply_measures(results.table, map(parsed_flag, own))
    if TOKENS in settings.measure:
        require(settings.tokenizer, "The measure `tokens` needs --tokenizer NAME.")
        table = with_reply_tokens(table, str(settings.tokenizer))
    models = table["model"].unique().to_pylist()
    return {name or models[0]: table} if name or len(models) == 1 else table


def _named(argument: str) -> str | dict[str, str]:
    """A path may hold `=` too, as in lr=1e-5/scores.parquet, and is taken as one if it exists."""
    name, _, path = argument.partition("=")
    is_path = not path or "://" in name or Path(argument).exists()
    return argument if is_path else {name: path}
