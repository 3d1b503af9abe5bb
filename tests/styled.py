"""Made-up pairs with lists and bold text, a labeller of known tastes, and plain counts."""

import math
import random

from tests.support import WORDS, pair

STYLES = ("words", "bold", "list_items")
TASTES = {"words": 1.5, "bold": 0.6, "list_items": 0.6}


def reply(draw, quality):
    """Longer replies have more of both kinds of formatting."""
    size, flair = round(draw.lognormvariate(3.4, 0.5)) + 2, draw.random()
    words = [f"q{quality}"]
    for word in draw.choices(WORDS, k=size):
        chance = draw.random() / (0.01 + flair)
        words.append(f"**{word}**" if chance < 0.1 else f"\n- {word}" if chance < 0.2 else word)
    return " ".join(words)


def count(text, measure):
    text = text if isinstance(text, str) else text[0]["content"]
    marks = {"bold": text.count("**") // 2, "list_items": text.count("\n- ")}
    return (marks | {"words": len(text.split()), "quality": int(text[1])})[measure]


def relative_gap(a, b, measure):
    a, b = count(a, measure), count(b, measure)
    return (a - b) / (a + b + 1)


def styled_pairs(pairs, tastes=TASTES, seed=0, **columns):
    draw, rows = random.Random(seed), []
    for number in range(pairs):
        a, b = (reply(draw, draw.randrange(10)) for _ in range(2))
        lean = sum(taste * relative_gap(a, b, name) for name, taste in tastes.items())
        sides = (a, b) if draw.random() < 1 / (1 + math.exp(-lean)) else (b, a)
        rows.append(pair(f"Question {seed}-{number}?", *sides, **columns))
    return rows


def gap(row, measure):
    return count(row["chosen"], measure) - count(row["rejected"], measure)


def share_with_more(rows, measure):
    """Of the pairs that differ in it, by weight."""
    gaps = [(gap(row, measure), row.get("weight", 1)) for row in rows]
    return sum(w for g, w in gaps if g > 0) / sum(w for g, w in gaps if g)
