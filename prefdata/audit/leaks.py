"""Which questions of a test set a prepared folder trains on."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from prefdata.formats.manifest import PACK_FOLDERS
from prefdata.formats.packs import groups_of, pairs_of
from prefdata.formats.sets import EvalSetFile
from prefdata.formats.shards import (
    Shards,
    files_in,
    read_row_groups,
    stored_questions,
    stored_tokenizer,
)
from prefdata.support.spans import Ints
from prefdata.table.questions import first_turn_in, hashes_of, normalised, question_hashes


def questions_of_set(path: str) -> Ints:
    """Of a file that `evalset` wrote. Its prompts may have gained an instruction since."""
    ids = EvalSetFile(path).facts()["prompt_id"].drop_null().unique().to_pylist()
    return np.array([int(each, 16) for each in ids], np.uint64)


def held_out_questions(shards: Shards) -> Ints:
    return np.unique(np.concatenate([hashes_of(()), *map(question_hashes, shards.held_out())]))


def trained_among(tested: Ints, shards: Shards, split: str) -> int:
    is_trained = np.zeros(len(tested), bool)
    for questions in _questions_in(shards, split) if len(tested) else ():
        is_trained |= np.isin(tested, questions)
    return int(is_trained.sum())


def _questions_in(shards: Shards, split: str) -> Iterator[Ints]:
    tokenizer = None
    for file in files_in(shards, PACK_FOLDERS[split]):
        if (stored := stored_questions(file)) is not None:
            yield stored
            continue
        # Releases up to 0.2 stored none. With most templates, the decoded text shows them.
        tokenizer = tokenizer or Tokenizer.from_str(stored_tokenizer(shards))
        for packs in read_row_groups(file):
            prompts: pa.Array = pairs_of(groups_of(packs))["chosen_prompt_ids"]
            texts = tokenizer.decode_batch(prompts.to_pylist(), skip_special_tokens=False)
            yield hashes_of(normalised(first_turn_in(text)) for text in texts)
