"""`prefdata.show`: pairs as they are read, or from their shards as the trainer sees them."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import polars as pl
import pyarrow as pa
from rich.console import Console
from rich.text import Text

from prefdata.engine.collect import run_in_order
from prefdata.engine.executors import Resources
from prefdata.errors import require, require_choice
from prefdata.exports.frames import for_users
from prefdata.formats.manifest import PACK_FOLDERS, WORK_FOLDER, is_prepared
from prefdata.formats.packs import KINDS, RC_KINDS, SIDES, groups_of, pairs_of
from prefdata.formats.shards import Shards, open_shards, stored_tokenizer
from prefdata.pipeline import Pairs, plan_of, read
from prefdata.reading.first_pair import reading_lines
from prefdata.sources.inputs import is_data
from prefdata.support.arguments import checked
from prefdata.support.spans import numbers, offsets_of, owners_of
from prefdata.support.storage import Location
from prefdata.support.terminal import printable
from prefdata.table.conversation import from_stored, instruction_text
from prefdata.tokens.decoder import Decoder

Pair = dict[str, Any]

# The marks stand in a margin, where no text from the data can imitate them.
_STYLES = {
    "prompt": "none",
    "instruction": "bold yellow",
    "scored": "green",
    "context": "none",
    "cut": "dim red",
}
_MARGIN = len("  instruction | ")
_LINE_END = "↵"


@checked
def show(
    shards: Any,
    *,
    split: str = "train",
    kind: str | None = None,
    id: str = "",
    skip: int = 0,
    count: int = 3,
) -> None:
    """Print `count` pairs of any or one `kind`, whose ids start with `id`.

    `shards` is a prepared folder, a pipeline of text pairs, or any input of `read`.
    """
    require(count >= 1 and skip >= 0, "Give a count of at least 1, and a skip of at least 0.")
    require_choice("kind", kind or "original", KINDS)
    if not holds_shards(shards):
        pairs = (
            read(shards, split=None if split == "train" else split) if is_data(shards) else shards
        )
        _show_text(pairs, kind, id, skip, count)
        return
    if not isinstance(shards, Shards):
        shards = open_shards(shards)
    splits = shards.manifest["splits"]
    require(
        split in splits, f"{shards.folder} has no {split} split. Choose from: {', '.join(splits)}."
    )
    decoder, console, shown = Decoder(stored_tokenizer(shards)), Console(soft_wrap=True), 0
    for shown, pair in enumerate(itertools.islice(_find(shards, split, kind, id, skip), count), 1):
        console.print(Text(("\n" if shown > 1 else "") + _heading(pair, skip + shown), "bold"))
        for mark, text in _parts(pair, decoder, _instruction(pair, shards)):
            for line in _marked(mark, text, console) if mark else [Text(text)]:
                console.print(line)
    kinds = ", ".join(f"{n:,} {name}" for name, n in splits[split]["kinds"].items())
    require(
        shown, f"No pair matches. The {split} split has {kinds}: loosen --kind, --id or --skip."
    )


def holds_shards(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike) or str(source).startswith("hf://"):
        return isinstance(source, Shards)
    folder = Location.of(source)
    parent, _, name = folder.uri.rpartition("/")
    if name in PACK_FOLDERS.values() and is_prepared(Location(parent)):
        return True  # Opening it says what to name instead.
    return is_prepared(folder) or (folder.is_folder() and (folder / WORK_FOLDER).is_folder())


def _show_text(pairs: Any, kind: str | None, id: str, skip: int, count: int) -> None:
    require(
        isinstance(pairs, Pairs), "show() takes pairs as text, or shards. Leave out tokenize()."
    )
    if id:
        pairs = pairs.filter(pl.col("id").str.starts_with(id))
    if kind and (kind != "original" or plan_of(pairs).is_augmented):
        require(plan_of(pairs).is_augmented, f"Only prepared pairs can be of the kind {kind}.")
        pairs = pairs.filter(pl.col("kind") == kind)
    with run_in_order(plan_of(pairs.head(skip + count)), Resources()) as tables:
        rows = for_users(pa.concat_tables(tables.of("rows"))).slice(skip).to_pylist()
        inputs = [
            each | {"first_pair": None} if "first_pair" in each else each
            for each in tables.result.inputs
        ]
        dropped = tables.result.counts[0]["dropped"]
    require(rows, f"No pair matches. Loosen --id or --skip. Reading dropped: {dropped or 'none'}.")
    console = Console(soft_wrap=True)
    console.print(Text("\n".join(reading_lines(inputs))))
    for number, row in enumerate(rows, skip + 1):
        console.print(Text(f"\nPair {number}: id {row['id']}", "bold"))
        prompts = [f"{side}_prompt" for side in SIDES] if row.get("direction") else ["prompt"]
        for name in (*prompts, *SIDES):
            console.print(Text(f"{name.capitalize().replace('_', ' ')}:"))
            for role, content, fields in map(from_stored, row[name]):
                for mark, text in (*fields, (role, content or ("(empty)" if not fields else ""))):
                    for line in _marked(mark.removesuffix("_content"), text, console):
                        console.print(line)


def _find(shards: Shards, split: str, kind: str | None, id: str, skip: int) -> Iterator[Pair]:
    for groups in map(groups_of, shards.packs(split)):
        stored = groups["pairs"].flatten()
        sizes = numbers(groups["pairs"].value_lengths())
        owners, firsts = owners_of(sizes), offsets_of(sizes)
        facts = zip(stored.field("id").to_pylist(), stored.field("kind").to_pylist(), strict=True)
        rows = [n for n, (i, k) in enumerate(facts) if i.startswith(id) and kind in (None, k)]
        for row in rows[skip:]:
            group = groups.slice(owners[row], 1)
            pair = pairs_of(group).to_pylist()[row - firsts[owners[row]]]
            tokens, starts = (
                group["tokens"][0].as_py(),
                offsets_of(group["segment_lengths"][0].as_py()),
            )
            for side in SIDES:  # A cut tail is stored only where another pair scores it.
                segment = stored[row][f"{side}_segment"].as_py()
                response = tokens[starts[segment] : starts[segment + 1]]
                pair[f"{side}_tail"] = response[len(pair[f"{side}_ids"]) :]
            yield pair
        skip = max(0, skip - len(rows))


def _heading(pair: Pair, number: int) -> str:
    facts = [pair["kind"], f"id {pair['id']}"]
    if pair["weight"] != 1:
        facts.append(f"weight {pair['weight']:g}")
    if pair["direction"]:
        facts.append(f"limit {pair['word_limit']} words or {pair['direction']}")
    return printable(f"Pair {number}: {', '.join(facts)}")


def _instruction(pair: Pair, shards: Shards) -> str | None:
    if not pair["direction"]:
        return None
    name = "lift" if pair["kind"] == "lift" else "rcbt"
    wording = next(s["wording"] for s in shards.manifest["recipe"] if s["step"] == name)
    return instruction_text(wording, pair["word_limit"], pair["direction"])


def _parts(pair: Pair, decoder: Decoder, instruction: str | None) -> Iterator[tuple[str, str]]:
    """Each mark with its text. A line with no mark is a heading."""
    one_prompt = pair["chosen_prompt_ids"] == pair["rejected_prompt_ids"]
    if pair["kind"] in RC_KINDS:
        yield "", "With joint scoring, DPO's default, both prompts are scored too."
    for side in SIDES:
        prompt_ids, ids, tail_ids = (pair[f"{side}_{p}"] for p in ("prompt_ids", "ids", "tail"))
        if not ids:
            continue
        whole, context = pair[f"{side}_uncut_length"], _context(pair, side)
        marks = ["context" if place in context else "scored" for place in range(len(ids))]
        marked = zip([*marks, *["cut"] * len(tail_ids)], ids + tail_ids, strict=True)
        runs = [
            (mark, [t for _, t in run]) for mark, run in itertools.groupby(marked, lambda m: m[0])
        ]
        prompt, *texts = decoder.parts(prompt_ids, *(run for _, run in runs))
        if side == "chosen" or not one_prompt:
            title = "Prompt" if one_prompt else f"Prompt of the {side} side"
            yield "", f"{title}: {len(prompt_ids):,} tokens"
            before, added, after = (
                prompt.rpartition(instruction) if instruction else ("", "", prompt)
            )
            yield from (("prompt", before), ("instruction", added), ("prompt", after))
        cut, unstored = whole - len(ids), whole - len(ids) - len(tail_ids)
        facts = f"{pair[f'{side}_words']:,} words, {marks.count('scored'):,} tokens scored"
        facts += f", {marks.count('context'):,} of context" if "context" in marks else ""
        facts += f", {cut:,} cut" if cut > 0 else ""
        if unstored:
            facts += f" ({unstored:,} of them not stored)" if tail_ids else " (not stored)"
        yield "", f"{side.capitalize()}: {facts}"
        yield from zip((mark for mark, _ in runs), texts, strict=True)


def _context(pair: Pair, side: str) -> set[int]:
    stretches = pair.get(f"{side}_context", ())
    return {place for each in stretches for place in range(each["start"], each["stop"])}


def _marked(mark: str, text: str, console: Console) -> Iterator[Text]:
    *ended, last = printable(text).split("\n")
    for line in [line + _LINE_END for line in ended] + ([last] if last else []):
        whole = Text(line, _STYLES.get(mark, "none"))
        width = max(20, console.width - _MARGIN)
        for piece in whole.wrap(console, width) if console.is_terminal else [whole]:
            yield Text.assemble((f"  {mark:<11} | ", "dim"), piece)
