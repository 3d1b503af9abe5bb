"""Learn from a file's first rows how to read it, and refuse it early if none of them fits."""

import logging
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from prefdata.errors import PrefdataError, require
from prefdata.io.fields import find_field
from prefdata.io.rows import source_rows
from prefdata.layouts import LAYOUTS
from prefdata.layouts.base import Conventions
from prefdata.layouts.options import ReadOptions
from prefdata.reading import columnar
from prefdata.recognition import offers
from prefdata.recognition.conventions import learn
from prefdata.recognition.refusals import first_refusal
from prefdata.recognition.sample import SAMPLE_ROWS, Sample
from prefdata.recognition.unused import by_scores, used_columns, warnings_about
from prefdata.support.keywords import worded
from prefdata.table.other_columns import check_column_count
from prefdata.table.transcripts import is_transcript

logger = logging.getLogger(__name__)

_MOST_WARNINGS = 8


@dataclass(frozen=True)
class Survey:
    layout: str | None = None
    columns: tuple[tuple[str, str], ...] = ()
    conventions: Conventions = Conventions()
    mapped_roles: tuple[str, ...] = ()  # The user's mappings that name a column of this file.
    may_be_columnar: bool = False
    warnings: tuple[tuple[str, str], ...] = ()  # (file, warning)
    unused: tuple[str, ...] = ()  # Columns that play no role.
    if_reversed: str = ""  # An offer, for scores that disagree with the labels.

    @property
    def needs_whole_file(self) -> bool:
        return self.layout in LAYOUTS and LAYOUTS[self.layout].join is not None

    @property
    def holds(self) -> str | None:
        return LAYOUTS[self.layout].holds if self.layout in LAYOUTS else None


def survey(name: str, kind: str, batch: pa.RecordBatch, options: ReadOptions) -> Survey:
    repeated = {column for column in batch.schema.names if batch.schema.names.count(column) > 1}
    require(not repeated, f"{name} has the column {min(repeated, default='')!r} twice. Rename one.")
    rows = source_rows(batch.slice(0, SAMPLE_ROWS))
    parsed = [(row, row.record) for row in rows if isinstance(row.record, dict)]
    if not parsed:
        return Survey()  # Reading will say why.

    check_column_count(max(len(record) for _, record in parsed), name)
    sample = learn([record for _, record in parsed], options, kind == "csv")
    if concern := first_refusal(sample):
        at_fault = (row for row, record in parsed if record is concern.record)
        places = [f"line {row.line}" if row.line else f"row {row.index + 1}" for row in at_fault]
        raise PrefdataError(f"{', '.join([name, *places])}: {offers.refusal(concern, sample)}")
    first = sample.records[0]
    used = used_columns(sample) | {name: name for name in options.pairing_by if name in first}
    idle = (role for role in sample.fields if role not in used)
    others = (each.name for each in (*sample.contents_of(*idle), *sample.unused))
    others = (name for name in others if name in first or not name.startswith("metadata."))
    return Survey(
        layout=sample.layout,
        columns=tuple(used.items()),
        unused=tuple(name for name in dict.fromkeys(others) if name not in used.values()),
        if_reversed=str(by_scores(sample) or ""),
        conventions=sample.conventions,
        mapped_roles=tuple(role for role, column in options.columns if find_field(column, first)),
        may_be_columnar=_may_be_columnar(sample),
        warnings=tuple((name, offers.warning(each, sample)) for each in warnings_about(sample)),
    )


def check_surveys(first_name: str, surveys: list[Survey], options: ReadOptions) -> None:
    """Say what only all the files together show."""
    first_files: dict[str, str] = {}
    for name, warning in (entry for each in surveys for entry in each.warnings):
        first_files.setdefault(warning, name)
    for warning, name in list(first_files.items())[:_MOST_WARNINGS]:
        logger.warning("%s: %s", name, worded(warning))
    if len(first_files) > _MOST_WARNINGS:
        logger.warning("The inputs have %d more such warnings.", len(first_files) - _MOST_WARNINGS)
    require(
        options.lists_candidates
        or not options.pairs_later
        or any(each.holds != "a pair" for each in surveys),
        f"{first_name} holds pairs already, so there are no replies to choose among. Leave out "
        "the settings for pairing. To even the lengths, pass --balance.",
    )
    for role, column in options.columns:
        require(
            not column
            or options.ignores_labels  # The flags were meant for the training data.
            or any(role in each.mapped_roles for each in surveys),
            f"{first_name} has no column {column!r}. Correct --column {role}=NAME.",
        )


def warn_of_reversed_scores(surveys: list[Survey], read: dict[str, Any]) -> None:
    offer = next((each.if_reversed for each in surveys if each.if_reversed), None)
    if offer and (count := read["figures"].get("rejected_scores_higher")):
        logger.warning(
            "the rejected response has the higher score in %s of the %s pairs. It stays the "
            "rejected one. %s",
            *(f"{count:,}", f"{read['out']:,}", worded(offer)),
        )


def _may_be_columnar(sample: Sample) -> bool:
    conventions = sample.conventions
    needs_rows = (
        conventions.saved_as_text
        or conventions.saved_lists
        or conventions.sides_repeat_prompt
        or conventions.names_speakers
        or is_transcript(sample.records[0].get("chosen"))
    )
    return sample.binding is not None and columnar.fits(sample.binding) and not needs_rows
