"""Where an export's pairs come from: one split of a prepared folder, or a pipeline."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from prefdata.engine.plan import Plan
from prefdata.errors import require
from prefdata.formats.manifest import PACK_FOLDERS, holds_trajectories, recipe_entry, usual_ending
from prefdata.formats.packs import groups_of, pairs_of
from prefdata.formats.shards import Shards, files_in, read_row_groups
from prefdata.stop_term import treats_length
from prefdata.table.conversation import Message
from prefdata.table.other_columns import free_name
from prefdata.tokens.decoder import Decoder
from prefdata.tokens.renderer import NO_EXTRAS, renderer_for
from prefdata.tokens.tokenizer import ChatTokenizer, tokenizer_of

_ROWS_AT_ONCE = 4096
PREPARATION = "preparation"  # The column from which our `DPOTrainer` works out its stop term.


@dataclass(frozen=True)
class Origin:
    name: str
    split: str
    recipe: list[dict[str, Any]]
    has_trajectories: bool
    tokenizer: Callable[[], ChatTokenizer]
    counts: Callable[[], list[dict[str, Any]]]
    # Tables of flat pairs, in parts that each hold all the pairs made from their rows.
    parts: Callable[[], Iterator[Iterator[pa.Table]]]

    @property
    def poet_eos(self) -> str | None:
        return next((step["eos"] for step in self.recipe if step["step"] == "poet"), None)

    @functools.cached_property
    def ending(self) -> list[int]:
        """The ids that end an ordinary reply."""
        tokenizer = self.tokenizer()
        own = usual_ending(self.counts()) if tokenizer.template.is_verbatim else ""
        renderer, encoder = renderer_for(tokenizer.template), Decoder(tokenizer.json).tokenizer
        frame = renderer.frame((Message("user", "Text"),), NO_EXTRAS)
        chat = renderer.chat(frame, (Message("assistant", "Text" + own),))
        whole, alone = (
            encoder.encode(text, add_special_tokens=False).ids[::-1]
            for text in (chat, own or frame.ending)
        )
        return list(os.path.commonprefix([whole, alone]))[::-1]

    def with_preparation(self, pairs: pa.Table) -> pa.Table:
        facts = {
            "treats_length": pa.repeat(treats_length(self.recipe), len(pairs)),
            "ending_ids": pa.repeat(pa.scalar(self.ending, pa.list_(pa.int32())), len(pairs)),
            "endings_dropped": pa.repeat(self.poet_eos == "drop", len(pairs)),
        }
        column = pa.StructArray.from_arrays(facts.values(), list(facts))
        names = [free_name(name, pairs.column_names, {PREPARATION}) for name in pairs.column_names]
        return pairs.rename_columns(names).append_column(PREPARATION, column)

    @staticmethod
    def of_shards(shards: Shards, split: str) -> "Origin":
        def parts() -> Iterator[Iterator[pa.Table]]:
            for file in files_in(shards, PACK_FOLDERS[split]):
                yield (pa.table(pairs_of(groups_of(packs))) for packs in read_row_groups(file))

        @functools.cache
        def tokenizer() -> ChatTokenizer:
            # Where `prepare` did without fastokens, it was told to or found it wrong.
            step = next(step for step in manifest["recipe"] if step["step"] == "tokenize")
            return replace(tokenizer_of(shards), use_fastokens=step["tokenizer"]["fastokens"])

        manifest = shards.manifest
        return Origin(
            str(shards.folder),
            split,
            manifest["recipe"],
            holds_trajectories(manifest),
            tokenizer,
            lambda: manifest["counts"],
            parts,
        )

    @staticmethod
    def of_pipeline(
        plan: Plan, collect: Callable[[], pa.Table], counts: Callable[[], list[dict[str, Any]]]
    ) -> "Origin":
        def parts() -> Iterator[Iterator[pa.Table]]:
            pairs = collect()
            require(len(pairs), "No pair is left. Call dropped() to see why.")
            yield (pairs.slice(at, _ROWS_AT_ONCE) for at in range(0, len(pairs), _ROWS_AT_ONCE))

        (tokenize,) = (step for step in plan.steps if step.name == "tokenize")
        return Origin(
            "this pipeline",
            "train",
            [
                *(recipe_entry("read", each) for each in plan.all_options),
                *(recipe_entry(step.name, step.settings) for step in plan.all_steps),
            ],
            plan.options.responses == "trajectory",
            lambda: tokenize.context["tokenizer"],
            functools.cache(counts),
            parts,
        )
