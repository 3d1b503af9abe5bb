"""From a shard's ids back to text."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from tokenizers import Tokenizer

from prefdata.shards.reader import Shards, stored_tokenizer


class Decoder:
    def __init__(self, shards: Shards) -> None:
        self.tokenizer = Tokenizer.from_str(stored_tokenizer(shards))

    def parts(self, *runs: Sequence[int]) -> list[str]:
        """The text of consecutive runs of ids.

        Each is decoded after those before it, since some tokenizers drop a text's first space.
        """
        prefixes = accumulate(list(run) for run in runs)
        texts = [self.tokenizer.decode(ids, skip_special_tokens=False) for ids in prefixes]
        return [text[shared_length(before, text) :] for before, text in pairwise(["", *texts])]

    def encode(self, text: str) -> list[int]:
        (encoding,) = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return list(encoding.ids)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    if first == second[: len(first)]:
        return len(first)
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, len(second))
