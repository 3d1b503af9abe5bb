"""A prepared folder's training pairs, as text again: just what the trainer scores."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

import pyarrow as pa
from tokenizers import Tokenizer

from prefdata.engine.plan import Plan, Step
from prefdata.exports.origins import Origin
from prefdata.formats.context import Context
from prefdata.formats.packs import SIDES
from prefdata.formats.shards import Shards, stored_tokenizer
from prefdata.layouts.options import ReadOptions
from prefdata.sources.inputs import InMemory
from prefdata.sources.selection import Selection
from prefdata.support.spans import Spans
from prefdata.support.tally import Tally
from prefdata.table.conversation import Message
from prefdata.table.questions import first_turn_in
from prefdata.table.schema import is_kind, messages_column, with_column


def trained_pairs(shards: Shards, *, with_later_turns: bool = False) -> Plan:
    """The ordinary ones, in the order of the packs. A prompt is its question alone.

    Only a template could tell the later turns apart, so they come as the whole rendered prompt.
    """
    source = InMemory(PurePath(str(shards.folder)).name, lambda: _decoded(shards, with_later_turns))
    options = replace(ReadOptions(verbatim=True), word_counter=shards.manifest["word_counter"])  # type: ignore[arg-type]
    return Plan((source,), Selection(), options, (Step("count_tokens", _as_stored),))


def _decoded(shards: Shards, with_later_turns: bool) -> Iterator[pa.Table]:
    tokenizer = Tokenizer.from_str(stored_tokenizer(shards))
    ending = Origin.of_shards(shards, "train").ending
    for pairs in map(pa.table, shards.pairs()):
        if not len(pairs := pairs.filter(is_kind(pairs, "original"))):
            continue
        prompts = tokenizer.decode_batch(pairs["chosen_prompt_ids"].to_pylist(), False)
        columns = {name: pairs[name] for name in ("id", "weight")}
        turns = ([first_turn_in(each), *[each] * with_later_turns] for each in prompts)
        columns["prompt"] = messages_column(
            [tuple(Message("user", t) for t in own) for own in turns]
        )
        for side in SIDES:
            ids = Spans.of(pairs[f"{side}_ids"])
            body = ids.sizes - ids.common_suffix(ending)
            texts = tokenizer.decode_batch(ids.head(body).to_lists().to_pylist(), False)
            columns[side] = messages_column([(Message("assistant", text),) for text in texts])
            columns[f"{side}_tokens"] = pa.array(Context.of(pairs, side).scored(ids.sizes))
        yield pa.table(columns)


def _as_stored(table: pa.Table, tally: Tally) -> pa.Table:
    for name in ("id", "weight"):
        table = with_column(table, name, table[f"source_{name}"]).drop_columns(f"source_{name}")
    return table
