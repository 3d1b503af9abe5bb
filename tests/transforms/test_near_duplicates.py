"""Near-duplicate prompts, against exact Jaccard similarity."""

import random
import string

import pytest

import prefdata
import prefdata.cli
from prefdata import PrefdataError
from tests.support import assistant, drops, folder_hashes, pair, texts, user, write_jsonl


def similarity(a, b):
    a, b = ({text[i : i + 5] for i in range(len(text) - 4)} for text in (a, b))
    return len(a & b) / len(a | b)


def edited_prompts(count, most_edits):
    """Unrelated prompts, and a copy of each with some words replaced."""
    draw = random.Random(0)

    def word():
        return "".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 8)))

    originals = [[word() for _ in range(40)] for _ in range(count)]
    copies = [list(words) for words in originals]
    for words in copies:
        for place in draw.sample(range(40), draw.randint(1, most_edits)):
            words[place] = word() + "x"
    return [list(map(" ".join, each)) for each in (originals, copies)]


def prompts_of(pairs):
    return [prompt[0] for prompt, *_ in texts(pairs)]


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [0.6, 0.8])
def test_copies_go_where_they_are_alike_enough(threshold, small_tasks):
    originals, copies = edited_prompts(500, 14)
    pairs = prefdata.read(list(map(pair, originals + copies))).near_duplicates(similarity=threshold)
    kept = prompts_of(pairs)
    assert kept[:500] == originals
    assert drops(pairs) == {"near_duplicate_prompt": 1000 - len(kept)}
    margins = {b: similarity(a, b) - threshold for a, b in zip(originals, copies, strict=True)}
    near = [copy in kept for copy, margin in margins.items() if margin > 0.08]
    far = [copy in kept for copy, margin in margins.items() if margin < -0.1]
    assert len(near) > 20 and sum(near) <= 0.02 * len(near)
    assert len(far) > 30 and sum(far) >= 0.98 * len(far)


@pytest.mark.slow
def test_grouping_keeps_every_pair_and_copies_on_one_side(small_tasks):
    originals, copies = edited_prompts(300, 1)
    mixed = prefdata.mix([list(map(pair, originals)), list(map(pair, copies))])

    def parted(pairs):
        train, held_out = (set(prompts_of(part)) for part in pairs.split(0.3))
        assert len(train) + len(held_out) == 600 and 120 < len(held_out) < 240
        return sum((a in train) != (b in train) for a, b in zip(originals, copies, strict=True))

    assert parted(mixed) > 80
    assert parted(mixed.near_duplicates("group")) == 0
    for too_late in (mixed.split()[0], mixed.near_duplicates("group")):
        with pytest.raises(PrefdataError, match="once, before split"):
            too_late.near_duplicates("group")


def test_pairs_of_one_prompt_and_later_turns_are_no_duplicates():
    (opening,), _ = edited_prompts(1, 1)
    rows = [pair(opening, chosen) for chosen in ("One.", "Two.")]
    rows += [pair([user(opening), assistant("Yes."), user("And?")]), pair("a"), pair("b")]
    assert len(prefdata.read(rows).near_duplicates()) == len(rows)


@pytest.mark.slow
@pytest.mark.parametrize("action", ["drop", "group"])
def test_the_command_gives_the_same_bytes_with_any_workers(
    action, toy_tokenizer, tmp_path, small_tasks
):
    originals, copies = edited_prompts(150, 1)
    file = write_jsonl(tmp_path / "pairs.jsonl", map(pair, originals + copies))
    for workers in "12":
        flags = ["--near-duplicates", action, "--workers", workers, "--out", tmp_path / workers]
        assert not prefdata.cli.main(
            list(map(str, ["prepare", file, "--tokenizer", toy_tokenizer, *flags]))
        )
    assert folder_hashes(tmp_path / "1") == folder_hashes(tmp_path / "2")
    splits = prefdata.open_shards(tmp_path / "1").manifest["splits"].values()
    assert sum(split["pairs"] for split in splits) == {"drop": 150, "group": 300}[action]
