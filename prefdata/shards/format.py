"""The shard format, version 1. docs/format.md describes it."""

import pyarrow as pa

FORMAT_NAME = "prefdata-shards"
FORMAT_VERSION = 1

MANIFEST = "manifest.json"
WORK_FOLDER = "_prefdata_work"
JOURNAL = f"{WORK_FOLDER}/journal.json"

# The folder of each split's packs. `eval/` itself holds the held-out text.
PACK_FOLDERS = {"train": "train", "eval": "eval_packs", "sft": "sft"}
EVAL_TEXT, DROPPED, TOKENIZER = "eval", "dropped", "tokenizer"
FOLDERS = (*PACK_FOLDERS.values(), EVAL_TEXT, DROPPED, TOKENIZER)

RC_KINDS = ("rc_chosen", "rc_rejected")
KINDS = ("original", *RC_KINDS, "lift", "sft")
SIDES = ("chosen", "rejected")

# What a pair keeps from text to shard, whatever its tokens.
PAIR_FACTS = pa.schema(
    [
        ("id", pa.string()),
        ("kind", pa.string()),
        ("weight", pa.float64()),
        ("direction", pa.string()),  # "less", "more", or null with no length instruction
        ("word_limit", pa.int32()),
        ("chosen_words", pa.int32()),  # Words and uncut lengths describe the whole response.
        ("rejected_words", pa.int32()),
        ("chosen_uncut_length", pa.int32()),
        ("rejected_uncut_length", pa.int32()),
    ]
)

# A side scores the first `length` tokens of a segment; the segment's ancestors are its prompt.
PAIR = pa.struct(
    [
        *PAIR_FACTS,
        ("chosen_segment", pa.int32()),
        ("chosen_length", pa.int32()),
        ("rejected_segment", pa.int32()),
        ("rejected_length", pa.int32()),
    ]
)


def _list_of(kind: pa.DataType) -> pa.ListType:
    return pa.list_(pa.field("element", kind, nullable=False))


# A group is a forest of non-empty segments in preorder. Indices count from the group's start.
GROUP_SCHEMA = pa.schema(
    [
        ("tokens", _list_of(pa.int32())),
        ("segment_lengths", _list_of(pa.int32())),
        ("segment_parents", _list_of(pa.int32())),  # -1 for a root
        ("pairs", _list_of(PAIR)),
    ]
)

# A pack has one entry in each column for each of its groups.
PACK_SCHEMA = pa.schema(
    [pa.field(field.name, _list_of(field.type), nullable=False) for field in GROUP_SCHEMA]
)

TOKEN_COLUMNS = ("chosen_prompt_ids", "chosen_ids", "rejected_prompt_ids", "rejected_ids")
