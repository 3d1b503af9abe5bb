"""The step that `inspect` adds to a pipeline: from each pair's text to a few numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.errors import require, suggestion
from prefdata.schema import BOOKKEEPING, FILE, WORDS, Messages, strings
from prefdata.shards.format import SIDES
from prefdata.sources.riders import as_text
from prefdata.spans import Ints, Spans, numbers
from prefdata.tally import Tally
from prefdata.tokens.chat import ChatTokenizer
from prefdata.transforms import cutting, splitting, tokenizing

MARKDOWN = {
    "list_items": r"(?m)^[ \t]*(?:[-*+•]|[0-9]{1,3}[.)])[ \t]+\S",
    "headings": r"(?m)^ {0,3}#{1,6}[ \t]+\S",
    "bold": r"\*\*[^*\s](?:[^*\n]*[^*\s])?\*\*",
}
# In code, a comment looks like a heading and a power like bold.
_FENCED_CODE = r"(?s)```.*?(?:```|$)"

DEFAULT_GROUPINGS = ("file", "source")
BY = "by "  # Starts the name of a column that holds a grouping's values.


def measure(
    table: pa.Table, tally: Tally, *, by: tuple[str, ...], **token_settings: Any
) -> pa.Table:
    """One row a pair: its prompt's hash, its groups, and each measure of each side."""
    columns: dict[str, Any] = {
        "id": strings(table["id"]),
        "prompt": splitting.prompt_hashes(table["prompt"]),
    }
    for side in SIDES:
        columns[f"{side}_words"] = numbers(table[WORDS[side]])
        prose = strings(Messages(table[side]).contents).str.replace_all(_FENCED_CODE, "")
        for name, pattern in MARKDOWN.items():
            columns[f"{side}_{name}"] = prose.str.count_matches(pattern).cast(pl.Int32)
    known = {"file": FILE} | {name: name for name in table.column_names if name not in BOOKKEEPING}
    for name in by:
        require(name in known, f"The pairs have no column {name!r}. {suggestion(name, known)}")
    for name in by or DEFAULT_GROUPINGS:
        if name in known:
            columns[BY + name] = strings(as_text(table[known[name]].to_pylist()))
    frame = pl.DataFrame(columns)
    if token_settings:
        tokens = _measure_tokens(table, tally, **token_settings)
        frame = frame.join(tokens, on="id", how="left", maintain_order="left")
    return frame.drop("id").to_arrow()


def rehearsed(figures: dict[str, int], step: str, section: str) -> dict[str, int]:
    """One section of the counts of a step that `measure` tried out."""
    prefix = f"{step}/{section}/"
    return {key.removeprefix(prefix): n for key, n in figures.items() if key.startswith(prefix)}


def _measure_tokens(
    table: pa.Table,
    tally: Tally,
    *,
    tokenizer: ChatTokenizer,
    max_length: int,
    poet_eos: str,
    **tokenize_settings: Any,
) -> pl.DataFrame:
    """Try `prepare`'s own steps, with and without POET, and keep their counts as figures."""

    def rehearse(name: str, step: Callable[..., pa.Table], rows: pa.Table, **options: Any) -> Any:
        own = Tally(name)
        result = step(rows, own, **options)
        for section, counts in own.sections.items():
            for key, count in counts.items():
                tally.count("figures", f"{name}/{section}/{key}", count)
        return result

    whole = rehearse(
        "tokenize", tokenizing.tokenize, table, tokenizer=tokenizer, **tokenize_settings
    )
    rehearse("limit", cutting.limit_length, whole, max_length=max_length)
    cut = rehearse("poet", cutting.poet, whole, eos=poet_eos)
    rehearse("limit_after_poet", cutting.limit_length, cut, max_length=max_length)

    def sizes(column: str) -> Ints:
        return Spans.of(whole[column]).sizes

    sequences = [sizes(f"{side}_prompt_ids") + sizes(f"{side}_ids") for side in SIDES]
    return pl.DataFrame(
        {"id": strings(whole["id"]), "longest": np.maximum(*sequences)}
        | {f"{side}_tokens": sizes(f"{side}_ids") for side in SIDES}
    )
