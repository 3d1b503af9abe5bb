import pyarrow.parquet as pq
import pytest

import prefdata
from tests.support import SMOL, assistant, pair, random_pairs, shard_pairs, user

HISTORY = [user("the owls watch " * 10), assistant("a lazy dog " * 10)]
ROWS = [
    *random_pairs(120),
    *(row | {"prompt": [*HISTORY, user(row["prompt"])]} for row in random_pairs(30, 1)),
]
COLUMNS = (
    "id",
    "kind",
    "weight",
    "chosen_prompt_ids",
    "chosen_ids",
    "rejected_prompt_ids",
    "rejected_ids",
)


def flat(rows):
    return sorted(tuple(row[name] for name in COLUMNS) for row in rows)


def read_as_documented(folder):
    """An independent reader, written from docs/formats.md."""
    for pack in pq.read_table(folder / "train").to_pylist():
        for tokens, lengths, parents, pairs in zip(*pack.values(), strict=True):
            starts = [sum(lengths[:index]) for index in range(len(lengths))]
            segments = [tokens[start : start + n] for start, n in zip(starts, lengths, strict=True)]
            open_path = []
            for index, parent in enumerate(parents):  # Preorder: a parent is on the current path.
                open_path = [
                    *(open_path[: open_path.index(parent) + 1] if parent >= 0 else []),
                    index,
                ]
            for row in pairs:
                for side in ("chosen", "rejected"):
                    node, prompt = row[f"{side}_segment"], []
                    row[f"{side}_ids"] = segments[node][: row[f"{side}_length"]]
                    while (node := parents[node]) >= 0:
                        prompt = segments[node] + prompt
                    row[f"{side}_prompt_ids"] = prompt
                yield row


@pytest.mark.slow
@pytest.mark.parametrize("length", [4096, 420])
def test_shards_hold_exactly_the_tokenized_pairs(toy_tokenizer, tmp_path, small_tasks, length):
    tokenized = prefdata.read(ROWS).rcbt(weight=0.3).lift(plus=True).tokenize(toy_tokenizer).poet()
    shards = tokenized.pack(length).write(tmp_path)
    expected = flat(tokenized.collect().to_pylist())
    assert flat(shard_pairs(shards)) == flat(read_as_documented(tmp_path)) == expected
    assert all(
        sum(map(len, pack)) <= length for b in shards.packs() for pack in b["tokens"].to_pylist()
    )
    assert prefdata.verify(tmp_path) == []


def test_shared_tokens_are_stored_once(toy_tokenizer):
    pairs = prefdata.read([pair([*HISTORY, user("Go")], " fox" * 50, " oak" * 20)])
    (row,) = pairs.tokenize(toy_tokenizer).collect().to_pylist()
    (pack,) = pairs.tokenize(toy_tokenizer).poet().pack().collect().to_pylist()
    assert pack["segment_lengths"] == [[len(row["chosen_prompt_ids"]), 22, 22]]

    # One history, three prompts and five replies: the fourth pair adds only one of them.
    (pack,) = pairs.rcbt().tokenize(toy_tokenizer).poet().pack().collect().to_pylist()
    assert pack["segment_parents"] == [[-1, 0, 1, 1, 0, 4, 0, 6, 6]]
    assert pack["segment_lengths"][0][0] > 60 and pack["segment_lengths"][0][2:4] == [52, 22]


def test_a_pair_larger_than_a_pack_is_counted(toy_tokenizer):
    packed = prefdata.read([pair(), pair(chosen=" fox" * 200)]).tokenize(toy_tokenizer).pack(100)
    assert packed.dropped()["reason"].to_pylist() == ["exceeds_pack_length"]


@pytest.mark.slow
def test_packs_of_real_data_are_full_and_shared(real_data, tmp_path):
    pairs = prefdata.read(real_data / "pairs/hh_helpful.jsonl.gz").clean().rcbt()
    train = pairs.tokenize(SMOL).pack(4096).write(tmp_path).manifest["splits"]["train"]
    assert train["tokens"] / (4096 * train["packs"]) > 0.99
    assert train["tokens"] / train["flat_tokens"] < 0.5


def test_the_other_splits_are_neither_cut_nor_augmented(toy_tokenizer, tmp_path):
    pairs = prefdata.read([row | {"note": "n"} for row in ROWS])
    train, held_out = pairs.split(0.2, sft=0.3)
    shards = train.rcbt().tokenize(toy_tokenizer).poet().pack().write(tmp_path)
    whole = {row["id"]: row for row in pairs.tokenize(toy_tokenizer).collect().to_pylist()}

    assert pq.read_table(tmp_path / "eval").to_pylist() == held_out.collect().to_pylist()
    assert prefdata.read(tmp_path).collect().to_pylist() == held_out.collect().to_pylist()
    assert flat(shard_pairs(shards, "eval")) == flat(
        whole[i] for i in held_out.collect()["id"].to_pylist()
    )
    for row in shard_pairs(shards, "sft"):
        assert (row["kind"], row["chosen_ids"], row["rejected_ids"]) == (
            "sft",
            whole[row["id"]]["chosen_ids"],
            [],
        )
    parts = [
        {row["id"] for row in shard_pairs(shards, split)} for split in ("train", "eval", "sft")
    ]
    assert all(parts) and sum(map(len, parts)) == len(set.union(*parts)) == len(ROWS)


def test_held_out_packs_lack_the_ending_if_training_pairs_do(toy_tokenizer, tmp_path):
    train, held_out = prefdata.read(ROWS).split(0.2)
    shards = train.tokenize(toy_tokenizer).poet(eos="drop").pack().write(tmp_path)
    whole = held_out.tokenize(toy_tokenizer).collect().to_pylist()
    bare = [
        row | {side: row[side][:-2] for side in ("chosen_ids", "rejected_ids")} for row in whole
    ]
    assert flat(shard_pairs(shards, "eval")) == flat(bare)
    assert prefdata.verify(tmp_path) == []
