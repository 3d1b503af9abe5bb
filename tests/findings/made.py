"""Pairs whose sides come from one source, so that nothing gives the labels away."""

import random

from tests.support import pair

_DRAW = random.Random(0)
ENGLISH = ["".join(_DRAW.choices("abcdefghiklmnoprstu", k=_DRAW.randint(2, 8))) for _ in range(600)]
CHINESE = [chr(0x4E00 + 7 * n) for n in range(600)]
_ZIPF = [1 / rank for rank in range(1, 601)]


def fair_pairs(count, seed=0, words=ENGLISH):
    rng, gap, stop = random.Random(seed), " " * (words is ENGLISH), ".。"[words is CHINESE]

    def text(sentences):
        return gap.join(
            gap.join(rng.choices(words, _ZIPF, k=rng.randint(5, 14))).capitalize() + stop
            for _ in range(sentences)
        )

    return [pair(text(2), text(rng.randint(1, 5)), text(rng.randint(1, 5))) for _ in range(count)]


def longer_wins(rows, share):
    """Puts the longer reply first in this share of the pairs."""
    for number, row in enumerate(rows):
        sides = sorted((row["chosen"], row["rejected"]), key=lambda text: -len(text.split()))
        chosen, rejected = sides[:: 1 if number % 100 < 100 * share else -1]
        yield row | {"chosen": chosen, "rejected": rejected}


def planted(rows, side, change, every=10):
    return [
        row | {side: change(row[side])} if n % every == 0 else row for n, row in enumerate(rows)
    ]
