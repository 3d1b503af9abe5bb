"""What must hold of packs and pairs, restated apart from the code that made them."""

import re

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from prefdata.formats.context import Context
from prefdata.formats.manifest import Manifest, holds_trajectories
from prefdata.formats.packs import KINDS, RC_KINDS, SIDES, groups_of, pack_schema
from prefdata.formats.shards import Shards
from prefdata.formats.upgrade import counted_words_otherwise, limits_count_reasoning
from prefdata.support.spans import Ints, Mask, Spans, numbers, offsets_of, owners_of
from prefdata.table.conversation import Message
from prefdata.table.reasoning import divided
from prefdata.table.schema import instructed_sides, is_kind
from prefdata.table.words import count_words
from prefdata.tokens.renderer import NO_EXTRAS, Renderer
from prefdata.tokens.tokenizer import tokenizer_of


def structure_problem(packs: pa.RecordBatch, manifest: Manifest, vocabulary: int) -> str | None:
    if not packs.schema.equals(pack_schema(trajectories=holds_trajectories(manifest))):
        return "its columns are not those of a pack"
    groups, pack_length = groups_of(packs), manifest["pack_length"]
    tokens, lengths, parents = (
        numbers(groups[name].flatten()) for name in ("tokens", "segment_lengths", "segment_parents")
    )
    counts, group_tokens = (
        numbers(groups[name].value_lengths()) for name in ("segment_lengths", "tokens")
    )
    if (
        len(parents) != len(lengths)
        or (lengths < 1).any()
        or (_sums(lengths, counts) != group_tokens).any()
    ):
        return "a group's segments do not add up to its tokens"
    if (_sums(group_tokens, numbers(packs["tokens"].value_lengths())) > pack_length).any():
        return f"a pack has more than {pack_length:,} tokens"
    if ((tokens < 0) | (tokens >= vocabulary)).any():
        return "a token is outside the vocabulary"
    first_segment = offsets_of(counts)
    if (
        (parents < -1) | (parents >= np.arange(len(parents)) - first_segment[owners_of(counts)])
    ).any():
        return "a segment comes before its parent"
    pairs, owner = groups["pairs"].flatten(), owners_of(numbers(groups["pairs"].value_lengths()))
    for side in SIDES:
        segment, scored = (numbers(pairs.field(f"{side}_{part}")) for part in ("segment", "length"))
        if ((segment < 0) | (segment >= counts[owner])).any():
            return "a pair refers to a segment outside its group"
        segment = segment + first_segment[owner]
        if ((scored < 0) | (scored > lengths[segment]) | (parents[segment] < 0)).any():
            return "a pair scores more than its segment holds, or has no prompt"
        if (
            not Context.of(pairs, side)
            .is_in_order(numbers(pairs.field(f"{side}_uncut_length")))
            .all()
        ):
            return "a pair's context is out of order, or does not lie within its response"
    return None


def broken_rules(
    pairs: pa.RecordBatch, split: str, manifest: Manifest, ending_length: int
) -> dict[str, Mask]:
    """For each rule, worded to follow "N pairs", the pairs that break it."""
    prompts, responses = (
        [Spans.of(pairs[f"{side}_{part}"]) for side in SIDES] for part in ("prompt_ids", "ids")
    )
    held, contexts = np.array([r.sizes for r in responses]), [Context.of(pairs, s) for s in SIDES]

    def of_the_assistant(sizes: Ints) -> Ints:
        return np.array([context.scored(own) for context, own in zip(contexts, sizes, strict=True)])

    scored, uncut = of_the_assistant(held), of_the_assistant(_both(pairs, "uncut_length"))
    prompt_sizes = np.array([prompt.sizes for prompt in prompts])
    totals = held + prompt_sizes
    same_prompt, same_response = prompts[0].equals(prompts[1]), responses[0].equals(responses[1])
    ordinary, is_rc = is_kind(pairs, "original"), is_kind(pairs, *RC_KINDS)
    instructed = is_rc | is_kind(pairs, "rc_both", "lift")
    is_cut = scored < uncut
    is_truncated = scored == of_the_assistant(manifest["max_length"] - prompt_sizes)
    has_no_endings = bool((poet := manifest["poet"]) and poet["eos"] == "drop")
    rules = {
        "have an unknown kind": ~is_kind(pairs, *KINDS),
        "have a weight that is not above 0": ~(numbers(pairs["weight"]) > 0),
        "exceed the maximum length": (totals > manifest["max_length"]).any(axis=0),
        "score no token": (scored[0] < 1) | ((scored[1] < 1) & ~is_kind(pairs, "sft")),
        "end in context": ((held > 0) & (scored == of_the_assistant(held - 1))).any(axis=0),
        "have equal sides": same_prompt & same_response,
        "should have one prompt, and have two": ~is_rc & ~same_prompt,
        "should hold the response fixed, and do not": is_rc & ~same_response,
        "have a length instruction, and were cut": instructed
        & (uncut - scored > ending_length * has_no_endings).any(axis=0),
        "have a label that their word counts contradict": instructed
        & wrong_labels(pairs, _both(pairs, "words")),
    }
    if poet and split == "train" and not poet["equal_lengths"]:
        # Shards do not say where an answer starts. The shorter one shows in being whole.
        is_whole = (uncut - scored <= ending_length * has_no_endings) | is_truncated
        rules["break POET's rule"] = ordinary & (poet["keep"] == 1) & ~is_whole.any(axis=0)
    elif poet and split == "train":
        most = np.maximum(1, np.floor(poet["keep"] * uncut.min(axis=0) + 1e-6))
        is_short = (scored[0] < most) & ~is_truncated[0] & (poet["eos"] == "keep")
        rules["break POET's rule"] = ordinary & (
            (scored[0] != scored[1]) | (scored[0] > most) | is_short
        )
    elif not (has_no_endings and split == "eval"):
        rules["were cut for no reason"] = (is_cut & ~is_truncated).any(axis=0)
    return rules


def wrong_labels(pairs: pa.RecordBatch, words: Ints) -> Mask:
    """`words` has a row for each side."""
    limits = numbers(pairs["word_limit"].fill_null(0))
    at_most = numbers(pairs["direction"]) == "less"
    chosen_meets, rejected_meets = np.where(at_most, words <= limits, words >= limits)
    wrong: Mask = np.where(is_kind(pairs, "rc_chosen"), rejected_meets, ~chosen_meets)
    wrong |= (is_kind(pairs, "rc_both") & ~rejected_meets) | (limits < 1)
    return wrong


def _both(pairs: pa.RecordBatch, name: str) -> Ints:
    return np.array([numbers(pairs[f"{side}_{name}"]) for side in SIDES])


def _sums(values: Ints, counts: Ints) -> Ints:
    return np.diff(offsets_of(values)[offsets_of(counts)])


_PAIRS_IN_SAMPLE = 32  # Of each row group. Decoding all would take longer than preparing did.


class DecodedRules:
    """Decode a sample of the instructed pairs, to see that their text agrees with their columns."""

    def __init__(self, shards: Shards) -> None:
        stored = tokenizer_of(shards)
        self._tokenizer = Tokenizer.from_str(stored.json)
        self._word_counter = shards.manifest["word_counter"]
        self.vocabulary: int = max(self._tokenizer.get_vocab().values()) + 1
        self._limits_count_reasoning = limits_count_reasoning(shards.manifest)

        self._counted_otherwise = counted_words_otherwise(shards.manifest)
        self._renderer = renderer = Renderer(stored.template)
        frame = renderer.frame((Message("user", "Question"),), NO_EXTRAS)
        self._opens_reasoning = renderer.opens_reasoning(frame.asking)
        reply = "PrefdataReply" + shards.manifest["tokenizer"].get("reply_ending", "")
        chat = renderer.chat(frame, (Message("assistant", reply),))
        around = chat.removeprefix(frame.text).split("PrefdataReply")
        self.ending_length = len(self._tokenizer.encode(around[-1], add_special_tokens=False))
        self._lead, self._ending = (
            self._round_trip(part).strip() for part in (around[0], around[-1])
        )

    def broken_rules(self, pairs: pa.RecordBatch) -> dict[str, Mask]:
        rows = np.flatnonzero(np.any(list(instructed_sides(pairs).values()), axis=0))
        sample = pairs.take(rows[:: max(1, len(rows) // _PAIRS_IN_SAMPLE)])
        limits = list(map(str, sample["word_limit"].to_pylist()))
        unstated, words = np.zeros(len(sample), bool), []
        for side, instructed in instructed_sides(sample).items():
            prompts = self._decode(sample[f"{side}_prompt_ids"])
            stated = [
                limit in text.replace(" ", "") for limit, text in zip(limits, prompts, strict=True)
            ]
            unstated |= instructed & ~np.array(stated, bool)
        is_comparable = np.ones(len(sample), bool)
        for side in SIDES:
            texts = self._decode(sample[f"{side}_ids"])
            if pattern := self._counted_otherwise:
                is_comparable &= np.array([not re.search(pattern, text) for text in texts], bool)
            replies = list(map(self._bare, texts))
            words.append(count_words(pa.array(replies, pa.string()), self._word_counter))
        return {
            "do not state their word limit in the prompt": unstated,
            "have a label that their decoded text contradicts": is_comparable
            & wrong_labels(sample, np.array(words)),
        }

    def _decode(self, column: pa.Array) -> list[str]:
        return list(self._tokenizer.decode_batch(column.to_pylist(), skip_special_tokens=False))

    def _round_trip(self, text: str) -> str:
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def _bare(self, reply: str) -> str:
        """The text that a limit counts."""
        text = reply.strip().removesuffix(self._ending)
        if self._limits_count_reasoning:
            return text.removeprefix(self._lead)
        _, answer = self._renderer.written_parts(
            text, is_open=self._opens_reasoning and self._renderer.closing in text
        )
        return divided((answer or "").removeprefix(self._lead))[1]
