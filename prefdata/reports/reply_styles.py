"""How much of each style a policy writes, to set beside the model that it started from."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.errors import PrefdataError, require
from prefdata.formats.results import MEASURE
from prefdata.reports.catalogue import REPLY_STYLE_METRICS
from prefdata.reports.comparing import metrics_of
from prefdata.stats.resampling import Figures, Resampler, ratio
from prefdata.steps.expressions import refuse_misleading
from prefdata.steps.settings import TokenizerSettings
from prefdata.steps.tokenize import tokenizer_for
from prefdata.steps.user_measures import Definition, parsed_measure
from prefdata.support.tally import Tally
from prefdata.table.conversation import Message
from prefdata.table.measures import COUNTED_FROM_TEXT, FORMATTING, MEASURES, Replies, as_numbers
from prefdata.table.schema import messages_column, with_column
from prefdata.table.words import count_words_by_row
from prefdata.tokens.encoder import encoder_for


def with_reply_measures(generations: pa.Table, own: Iterable[tuple[str, Definition]]) -> pa.Table:
    replies = _counted(generations)
    for name, definition in own:
        if definition is None and MEASURE + name in generations.column_names:
            continue
        numbers = as_numbers(generations, _evaluated(replies, name, definition))
        column = pa.array(numbers, mask=np.isnan(numbers))
        generations = with_column(generations, MEASURE + name, column)
    return generations


def with_reply_tokens(generations: pa.Table, tokenizer: str) -> pa.Table:
    encoder = encoder_for(tokenizer_for(TokenizerSettings(tokenizer, fastokens=False)))
    texts = [text or "" for text in generations["output"].to_pylist()]
    return with_column(generations, MEASURE + "tokens", encoder.encode(texts, Tally("")).sizes)


def with_shared_measures(generations: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    """Models are compared on the same prompts, so a value that one lacks is left out for all."""
    for column in (name for name in generations.columns if name.startswith(MEASURE)):
        if column.removeprefix(MEASURE) in COUNTED_FROM_TEXT:
            notes.append(f"`{column}` is not used, since that is counted in the text. Rename it.")
            generations = generations.drop(column)
            continue
        is_known = pl.col(column).is_finite().fill_null(False)
        missing = generations.filter(~is_known & is_known.any().over("model"))["key"]
        if lacking := missing.n_unique():
            notes.append(f"`{column}` leaves out {lacking:,} prompts where a model has no number.")
        is_shared = is_known & ~pl.col("key").is_in(missing.implode())
        generations = generations.with_columns(pl.when(is_shared).then(column))
    return generations


def _evaluated(replies: pl.DataFrame, name: str, definition: Definition) -> pl.Series:
    expression, *others = parsed_measure(name, definition)
    require(
        not others,
        f"Generations have one reply to a row. Give {name!r} as SQL of its `text`, or put it in "
        f"the column {MEASURE}{name}.",
    )
    assert isinstance(expression, pl.Expr), "a flag gives no function"
    try:
        refuse_misleading(expression, replies)
        return replies.with_columns(expression)[name]
    except pl.exceptions.PolarsError as error:
        problem = str(error).split("\n")[0]
        raise PrefdataError(
            f"Cannot evaluate {expression}: {problem}. A reply has {', '.join(replies.columns)}."
        ) from error


def reply_measures(generations: pl.DataFrame) -> list[str]:
    own = (name.removeprefix(MEASURE) for name in generations.columns if name.startswith(MEASURE))
    return list(dict.fromkeys([*FORMATTING, *own])) if len(generations) else []


def of_replies(
    generations: pl.DataFrame, asked_for: Sequence[str], resampler: Resampler
) -> dict[str, Any]:
    """With no limit set. Unless asked for, a style that no model writes is left out."""
    rows = generations.filter(pl.col("direction").is_null())
    counted, styles = _counted(rows.select("output", "word_counter").to_arrow()), {}
    for measure in reply_measures(rows):
        values = rows.get_column(MEASURE + measure, default=None)
        values = counted[measure] if values is None else values
        if measure in asked_for or (not asked_for and (values != 0).any()):
            frame = rows.select("model", "block", value=values, words=counted["answer_words"])
            by_model = frame.drop_nulls().partition_by("model", as_dict=True, include_key=False)
            measured = [(model, "", _rates(own, resampler)) for (model,), own in by_model.items()]
            styles[measure] = metrics_of(measured, REPLY_STYLE_METRICS)
    return styles


def _rates(rows: pl.DataFrame, resampler: Resampler) -> Figures:
    totals = resampler.totals([rows])
    density = totals.estimate(100 * ratio(totals["value"], totals["words"])[:, 0])
    return Figures({"per_reply": totals.means("value")[0], "per_100_words": density})


def _counted(generations: pa.Table) -> pl.DataFrame:
    outputs = generations["output"].to_pylist()
    replies = Replies(messages_column([(Message("assistant", text or ""),) for text in outputs]))
    reasoning, answer = (
        count_words_by_row(texts, generations) for texts in (replies.reasoning, replies.answer)
    )
    return pl.DataFrame(
        {"text": pl.Series(replies.answer), "reasoning": pl.Series(replies.reasoning)}
        | {"words": reasoning + answer, "reasoning_words": reasoning, "answer_words": answer}
        | {
            n: each.counted_by(replies).cast(pl.Int32)
            for n, each in MEASURES.items()
            if each.counted_by
        }
    )
